"""The instances that episodes were played on: those still alive, or new ones on which the turns are replayed."""

import json
from collections.abc import Sequence

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.environments.calls import Script, reward_call, stored_calls
from engine.environments.pool import Instance, World

Episodes = Sequence[tuple[Group, Rollout]]


def record_of(group: Group, rollout: Rollout) -> str:
    """Equal for episodes that leave their instances in the same state."""
    return json.dumps([group.environment.get("seed"), group.columns, rollout.episode.get("sample"), rollout.messages])


def instances_of(world: World, episodes: Episodes, control: Control) -> list[Instance]:
    """Nothing is replayed yet."""
    offer, records = world.offer(control), [record_of(*each) for each in episodes]
    if world.kept.keys().isdisjoint(records):
        world.forget()
    for record, episode in zip(records, episodes, strict=True):
        if record not in world.kept:
            stored = list(stored_calls(*episode, offer.tool_names, offer.responds))
            world.kept[record] = Instance([call for call, _ in stored], {call.seed: check for call, check in stored})
    return [world.kept[record] for record in records]


def divergence_of(world: World, group: Group, rollout: Rollout) -> str:
    """The function that answered otherwise in the episode's replay than in its stored turns, if any did."""
    instance = world.kept.get(record_of(group, rollout))
    return instance.divergence if instance else ""


def replay(world: World, instances: list[Instance], control: Control) -> None:
    def nothing_more() -> Script:
        yield from ()

    with world.calling(control):
        for instance in dict.fromkeys(instances):
            world.run(instance, nothing_more())
        world.finish(control)


def own_rewards(world: World, episodes: Episodes, control: Control) -> list[float | None]:
    """What `get_reward` says of each."""
    instances, scores = instances_of(world, episodes, control), dict[Instance, float | None]()

    def asking(instance: Instance, group: Group, rollout: Rollout) -> Script:
        scores[instance] = (yield reward_call(group.environment.get("seed", 0), rollout.episode.get("sample", 0))).value

    with world.calling(control):
        for instance, episode in dict(zip(instances, episodes, strict=True)).items():
            world.run(instance, asking(instance, *episode))
        world.finish(control)
    return [scores[instance] for instance in instances]


def rewards_repeat(world: World, rescored: Episodes, name: str, control: Control) -> bool:
    """A hidden state may show in no reply. A second replay tells it from an edit, where `get_reward` has changed."""
    changed = [
        (group, rollout)
        for group, rollout in rescored
        if "reward" in rollout.episode and rollout.episode["reward"] != rollout.rewards[name]
    ]
    if not changed:
        return True
    world.forget()
    return own_rewards(world, changed, control) == [rollout.rewards[name] for _, rollout in changed]
