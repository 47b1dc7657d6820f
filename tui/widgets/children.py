"""Runs a command in another process, which keeps MLX and a second model out of the screen's."""

import json
import subprocess
import sys
import tempfile
import time
from typing import Any

from engine.core.control import Control
from engine.core.errors import TillerError
from tui.widgets.jobs import SECONDS_BETWEEN_LOOKS


def last_json_of(module: str, arguments: list[str], control: Control, given: str = "") -> tuple[Any, list[str]]:
    """The last line that it prints, and its warnings. A job that is cancelled ends the process."""
    with tempfile.TemporaryFile() as fed, tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as errors:
        fed.write(given.encode())
        fed.seek(0)
        command = [sys.executable, "-P", "-m", module, *arguments]
        with subprocess.Popen(command, stdin=fed, stdout=printed, stderr=errors) as child:
            try:
                while child.poll() is None:
                    control.poll()
                    time.sleep(SECONDS_BETWEEN_LOOKS)
            finally:
                child.terminate()
        printed.seek(0)
        errors.seek(0)
        said = errors.read().decode(errors="replace")
        if child.returncode:
            _, is_explained, cause = said.rpartition("error: ")
            raise TillerError(cause.strip() if is_explained else f"Its process ended with status {child.returncode}.")
        return json.loads(printed.read().splitlines()[-1]), [
            line for line in said.splitlines() if line.startswith("warning: ")
        ]
