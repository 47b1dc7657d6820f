"""The child process of an environment, which is sent calls without waiting for their replies."""

import json
import os
import select
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.rewards.process import LEAST_SECONDS_TO_LOAD, ProcessLost, RewardProcess
from engine.settings.environment import EnvironmentSettings


class EnvironmentProcess(RewardProcess):
    program = Path(__file__).with_name("child.py")

    def __init__(self, settings: EnvironmentSettings) -> None:
        super().__init__(Path(settings.file))
        self._settings, self._unsent = settings, bytearray()
        # When a part of a request or a reply last passed.
        self.active_at = time.monotonic()

    def start(self, describe: bool, control: Control) -> dict[str, Any]:
        """Imports the file. Describing its tools also imports transformers, which takes a while."""
        request = {"environment": self._settings.model_dump(), "describe": describe}
        self._exchange("environment", request, max(self._settings.timeout, LEAST_SECONDS_TO_LOAD), control)
        return self.last_reply

    def send(self, request: dict[str, Any]) -> None:
        self._unsent += json.dumps(request).encode() + b"\n"

    def receive(self, seconds: float) -> list[dict[str, Any]]:
        """Sends what it can, and gives the replies that have come. It waits no longer even for a frozen child."""
        with suppress(BrokenPipeError):  # Reading then says how it died.
            while self._unsent and select.select([], [self._requests], [], 0)[1]:
                del self._unsent[: self._requests.write(self._unsent[: select.PIPE_BUF])]
                self.active_at = time.monotonic()
        ready = select.select([self._replies, self._output], [self._requests] * bool(self._unsent), [], seconds)[0]
        self._read_output()
        if self._replies not in ready:
            return []
        if not (chunk := os.read(self._replies, 1 << 20)):
            raise ProcessLost(f"its process ended with status {self._exit_status()}")
        self.active_at = time.monotonic()
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        return list(map(json.loads, lines))

    def report_output(self, control: Control) -> None:
        """What went past the calls' own streams, as a subprocess's output does."""
        self._report_output("environment", 0, control)
