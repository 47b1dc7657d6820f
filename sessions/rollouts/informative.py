"""Which of a step's groups is most worth a look."""

from statistics import pstdev

from engine.core.records import Group


def most_informative(groups: list[Group]) -> int:
    """One that is being written; or else the one whose rewards differ most, or that the model has most wrong."""

    def worth(group: Group) -> tuple[bool, float]:
        first, rewards = group.rollouts[0], [each.reward for each in group.rollouts if each.reward is not None]
        if "margin" in first.details:
            return False, -(first.details["margin"] or 0.0)
        loss = first.details.get("nll") or first.details.get("divergence") or 0.0
        return is_being_written(group), pstdev(rewards) if len(rewards) > 1 else loss

    return max(range(len(groups)), key=lambda index: worth(groups[index]), default=0)


def is_being_written(group: Group) -> bool:
    return any(each.finish is None and each.token_ids for each in group.rollouts)
