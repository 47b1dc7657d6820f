"""A completion as `tiller rollouts --json` and the Python API give it."""

from engine.core.records import Group, Metrics


def rollout_row(group: Group, index: int, images: list[str], is_held_out: bool = False) -> Metrics:
    rollout = group.rollouts[index]
    return {
        "id": group.id_of(index, is_held_out),
        **{key: getattr(group, key) for key in ("step", "group", "prompt", "answer", "bucket", "reward_version")},
        **{key: value for key, value in vars(rollout).items() if key != "details"},
        **rollout.details,
        "tokens": rollout.length,
        "images": images,
        "model_input": group.model_input,
        **({"environment": group.environment} if group.environment else {}),
    }
