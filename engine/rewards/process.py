"""Calls one of the user's rewards in a worker, and says which call printed what."""

from collections.abc import Iterable
from itertools import chain, repeat
from typing import NamedTuple

from engine.core.control import Control
from engine.core.records import Metrics
from engine.host.secrets import with_secrets
from engine.rewards.child import END_OF_CALL
from engine.settings import RewardSettings
from engine.workers.child import Message
from engine.workers.user_files import MOST_KEPT, report_printed, shortened
from engine.workers.worker import Worker, WorkerTimeout

PROGRAM = "engine.rewards.child"


class Outcome(NamedTuple):
    """Of one reward for one completion."""

    score: float | None
    printed: str
    logged: Metrics


class Scored(NamedTuple):
    outcomes: list[Outcome]
    # By calls on many completions, so that it belongs to none of them.
    printed: str = ""
    # Whether the function takes one completion at a time, and one call follows another.
    takes_one: bool = False
    needs_instances: bool = False

    @classmethod
    def of(cls, scores: Iterable[float | None]) -> "Scored":
        return cls([Outcome(score, "", {}) for score in scores])

    @property
    def scores(self) -> list[float | None]:
        return [outcome.score for outcome in self.outcomes]


def call_reward(worker: Worker, reward: RewardSettings, request: Message, seconds: float, control: Control) -> Scored:
    """A request with nothing to score only imports the file, and checks the function's signature."""
    request = request | reward.model_dump(include={"retries", "concurrency", "timeout", "file"})
    request |= {"args": with_secrets(reward.args), "function": reward.callee}
    parts: list[Message] = []
    try:
        answer = worker.call(request, seconds, control, parts.append)
    except WorkerTimeout as error:
        raise WorkerTimeout(f"{error}. Mend it, or raise its `timeout`") from None
    finally:
        by_call = worker.take_output().split(END_OF_CALL)
        report_printed(reward.name, "".join(by_call), control)
    own, shared = (by_call, "") if answer.get("takes_one") else ([], "".join(by_call))
    scores = (score for part in parts for score in part.get("scores", ()))
    printed = chain((shortened(each, MOST_KEPT) for each in own), repeat(""))
    logged: Iterable[Metrics] = chain((each for part in parts for each in part.get("logged", ())), repeat({}))
    return Scored(list(map(Outcome, scores, printed, logged)), shortened(shared, MOST_KEPT), **answer)
