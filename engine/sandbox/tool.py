"""The built-in `python` tool. Its docstring is what the model reads of it."""

import atexit

from engine.core.control import Control
from engine.core.limits import CODE_SECONDS
from engine.sandbox.hosts import Hosts

_MOST_OUTPUT = 2000
_hosts = Hosts()
atexit.register(_hosts.close)


def run_python(code: str) -> str:
    """Runs Python with its standard library, and returns what it prints. Nothing is kept between calls.

    Args:
        code: The program to run.
    """
    if not isinstance(code, str):
        raise TypeError("code must be text")
    answer = _hosts.call({"do": "run_script", "code": code, "seconds": CODE_SECONDS, "most": _MOST_OUTPUT}, Control())
    if "stopped" in answer:
        raise RuntimeError(answer["stopped"])
    return str(answer["output"])
