"""Calls the user's rewards in a child process, and says which call printed what."""

from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.events import Printed
from engine.core.records import Metrics
from engine.core.user_code import read_source
from engine.host.secrets import keep_secrets_read_by, with_secrets
from engine.rewards.child import END_OF_CALL
from engine.settings import RewardSettings
from engine.workers.user_files import shortened
from engine.workers.worker import Worker, WorkerTimeout

# Importing a large package takes longer than any sensible limit on one call.
LEAST_SECONDS_TO_LOAD = 60.0
_MOST_PRINTED, _MOST_KEPT_WITH_A_ROLLOUT = 1 << 16, 2000


class RewardProcess(Worker):
    def __init__(self, takes: str = "completions", module: str = "engine.rewards.child") -> None:
        super().__init__(module)
        self._takes, self._takes_one = takes, dict[str, bool]()
        # Of the last request: all that it printed, and that of each call if there was one for each completion.
        self.printed, self.printed_by_call = "", list[str]()
        self.logged: list[Metrics] = []
        self.answer: dict[str, Any] = {}

    def load(self, reward: RewardSettings, control: Control) -> None:
        """Import the file, and check that the function is there with a known signature."""
        keep_secrets_read_by(read_source(Path(reward.file or "")))
        self._score(reward, {"seed": 0}, max(reward.timeout, LEAST_SECONDS_TO_LOAD), control)
        self._takes_one[reward.name] = self.answer["takes_one"]

    def takes_one(self, reward: RewardSettings, control: Control) -> bool:
        """Whether the function takes one completion at a time, and one call follows another."""
        if reward.name not in self._takes_one:
            self.load(reward, control)
        return self._takes_one[reward.name]

    def score(self, reward: RewardSettings, request: dict[str, Any], control: Control) -> list[float | None]:
        return self._score(reward, request, reward.timeout, control)

    def report_output(self, name: str, control: Control, calls: int = 0) -> None:
        by_call = self.take_output().split(END_OF_CALL)
        printed = "".join(by_call)
        self.printed = shortened(printed, _MOST_KEPT_WITH_A_ROLLOUT)
        by_call = [*by_call, *[""] * calls][:calls]
        self.printed_by_call = [shortened(each, _MOST_KEPT_WITH_A_ROLLOUT) for each in by_call]
        if printed:
            control.emit(Printed(name, shortened(printed, _MOST_PRINTED, "\n[more was printed]")))

    def _score(
        self, reward: RewardSettings, request: dict[str, Any], seconds: float, control: Control
    ) -> list[float | None]:
        request = request | reward.model_dump(include={"retries", "concurrency", "timeout", "file"})
        request |= {"args": with_secrets(reward.args), "function": reward.callee, "takes": self._takes}
        parts, self.answer = list[dict[str, Any]](), {}
        try:
            self.answer = self.call(request, seconds, control, parts.append)
        except WorkerTimeout as error:
            raise WorkerTimeout(f"{error}. Mend it, or raise its `timeout`") from None
        finally:
            scores = [score for part in parts for score in part.get("scores", ())]
            self.report_output(reward.name, control, len(scores) if self.answer.get("takes_one") else 0)
        self.logged = [logged for part in parts for logged in part.get("logged", ())]
        return scores
