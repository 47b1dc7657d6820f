"""The instances that episodes were played on: those still alive, or new ones on which the turns are replayed."""

import json
from collections.abc import Sequence

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.environments.calls import Script, reward_call, stored_calls
from engine.environments.pool import EnvironmentPool, Instance

Episodes = Sequence[tuple[Group, Rollout]]


def record_of(group: Group, rollout: Rollout) -> str:
    """Equal for episodes that leave their instances in the same state."""
    return json.dumps([group.environment.get("seed"), group.columns, rollout.episode.get("sample"), rollout.messages])


def instances_of(pool: EnvironmentPool, episodes: Episodes, control: Control) -> list[Instance]:
    """Nothing is replayed yet."""
    interface, records = pool.interface(control), [record_of(*each) for each in episodes]
    if pool.kept.keys().isdisjoint(records):
        pool.forget()
    for record, episode in zip(records, episodes, strict=True):
        if record not in pool.kept:
            stored = list(stored_calls(*episode, interface.tool_names, interface.responds))
            pool.kept[record] = Instance([call for call, _ in stored], {call.seed: check for call, check in stored})
    return [pool.kept[record] for record in records]


def divergence_of(pool: EnvironmentPool, group: Group, rollout: Rollout) -> str:
    """The function that answered otherwise in the episode's replay than in its stored turns, if any did."""
    instance = pool.kept.get(record_of(group, rollout))
    return instance.divergence if instance else ""


def replay(pool: EnvironmentPool, instances: list[Instance], control: Control) -> None:
    def nothing_more() -> Script:
        yield from ()

    with pool.calling(control):
        for instance in dict.fromkeys(instances):
            pool.run(instance, nothing_more())
        pool.finish(control)


def own_rewards(pool: EnvironmentPool, episodes: Episodes, control: Control) -> list[float | None]:
    """What `get_reward` says of each."""
    instances, scores = instances_of(pool, episodes, control), dict[Instance, float | None]()

    def asking(instance: Instance, group: Group, rollout: Rollout) -> Script:
        scores[instance] = (yield reward_call(group.environment.get("seed", 0), rollout.episode.get("sample", 0))).value

    with pool.calling(control):
        for instance, episode in dict(zip(instances, episodes, strict=True)).items():
            pool.run(instance, asking(instance, *episode))
        pool.finish(control)
    return [scores[instance] for instance in instances]


def rewards_repeat(pool: EnvironmentPool, rescored: Episodes, name: str, control: Control) -> bool:
    """A hidden state may show in no reply. A second replay tells it from an edit, where `get_reward` has changed."""
    changed = [
        (group, rollout)
        for group, rollout in rescored
        if "reward" in rollout.episode and rollout.episode["reward"] != rollout.rewards[name]
    ]
    if not changed:
        return True
    pool.forget()
    return own_rewards(pool, changed, control) == [rollout.rewards[name] for _, rollout in changed]
