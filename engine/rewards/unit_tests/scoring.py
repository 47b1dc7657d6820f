"""Runs the tests of a step's completions, a few at a time."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from tempfile import TemporaryDirectory

from engine.core.control import Control, Interrupted
from engine.core.records import Group
from engine.data.holdout import Selection
from engine.data.rows.code_tests import read_tests
from engine.rewards.built_in import question_of
from engine.rewards.process import Outcome
from engine.rewards.unit_tests.program import program_of
from engine.rewards.unit_tests.suite import Suite, suite_of
from engine.sandbox.hosts import Hosts
from engine.settings import RewardSettings
from engine.workers.child import Message
from engine.workers.user_files import shortened
from engine.workers.worker import POLL_SECONDS

_LONGEST_TEST_SHOWN, _ROWS_CHECKED = 600, 5000


class _Abandonable(Control):
    """The control of the threads, since only the runner's own may poll the run's."""

    is_abandoned = False

    def poll(self) -> None:
        if self.is_abandoned:
            raise Interrupted


def check_tests(reward: RewardSettings, rows: Selection) -> None:
    """Refuses a row whose tests no reply could pass. A fault among the later rows pauses the run at that row."""
    for index in rows.indices[:_ROWS_CHECKED]:
        example = rows.examples[index]
        with rows.examples.naming_row(index):
            suite_of(read_tests(example.columns, reward.tests), question_of(example.prompt))


def run_unit_tests(hosts: Hosts, reward: RewardSettings, groups: list[Group], control: Control) -> list[Outcome]:
    """What a completion `printed` is the test that it failed."""
    own, threads, jobs = _Abandonable(), ThreadPoolExecutor(min(reward.concurrency, os.cpu_count() or 1)), []
    try:
        for group in groups:
            prompt = question_of(group.prompt)
            suite = suite_of(read_tests(group.columns, reward.tests), prompt)
            replies = [rollout.completion for rollout in group.rollouts]
            by_reply = {
                reply: threads.submit(_test, hosts, reward, suite, program_of(reply, suite, prompt), own)
                for reply in dict.fromkeys(replies)
            }
            jobs += [by_reply[reply] for reply in replies]
        while wait(jobs, POLL_SECONDS).not_done:
            control.poll()
        return [job.result() for job in jobs]
    finally:
        own.is_abandoned = True
        threads.shutdown(cancel_futures=True)


def _test(hosts: Hosts, reward: RewardSettings, suite: Suite, program: Message, control: Control) -> Outcome:
    tests = {"steps": [step[:2] for step in suite.steps], "runs_all": bool(reward.partial_credit)}
    tests |= {"names": suite.names, "context": suite.context, "library": suite.library}
    with TemporaryDirectory(prefix="tiller-answers-") as mailbox:
        request = {"do": "run_tests", "program": program, "tests": tests, "mailbox": mailbox}
        verdict = hosts.call(request | {"seconds": reward.timeout}, control)
    share = verdict.get("passed", 0) / suite.size
    return Outcome(share if reward.partial_credit else float(share == 1), _report(suite, verdict), {})


def _report(suite: Suite, verdict: Message) -> str:
    lines = []
    if (place := verdict.get("failed")) is not None:
        step, number = suite.steps[place], sum(each.is_test for each in suite.steps[: place + 1])
        which = f"Test {number} of {suite.size}" if step.is_test else "The tests' setup"
        lines.append(f"{which} failed: {shortened(step.shown, _LONGEST_TEST_SHOWN)}")
    if "stopped" in verdict:
        lines.append(f"The code stopped: {verdict['stopped']}")
    elif "cause" in verdict:
        lines.append(verdict["cause"])
    return "\n".join(lines)
