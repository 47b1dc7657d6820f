"""Time to score 64 different completions with three tests each: `python -m benchmarks.unit_tests`."""

import time
from contextlib import closing

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.rewards.unit_tests.scoring import run_unit_tests
from engine.sandbox.hosts import Hosts
from engine.settings import RewardSettings

TARGET_SECONDS = 3.0


def group(factor: int) -> Group:
    """Half of its completions are right, and the others fail only the last test."""
    tests = [f"assert scale({given}) == {[factor * n for n in given]}" for given in ([], [1, 2], [3, -4, 5])]
    replies = [
        f"```python\ndef scale(numbers):\n    return [{factor} * {name} for {name} in numbers{kept}]\n```"
        for name in "abcd"
        for kept in ("", "[:2]")
    ]
    rollouts = [Rollout(reply, [], [], "stop") for reply in replies]
    return Group(1, factor, "Write scale(numbers).", None, None, {"test_list": tests}, rollouts)


def main() -> None:
    groups, reward = [group(factor) for factor in range(2, 10)], RewardSettings(name="unit_tests")
    print(f"| step | seconds, of a target of {TARGET_SECONDS:g} |\n|---|---|")
    with closing(Hosts()) as hosts:
        for step in ("the first, which starts the sandboxes", "a later one"):
            started = time.perf_counter()
            outcomes = run_unit_tests(hosts, reward, groups, Control())
            print(f"| {step} | {time.perf_counter() - started:.2f} |")
            assert [each.score for each in outcomes] == [1, 0] * 32


if __name__ == "__main__":
    main()
