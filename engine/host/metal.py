"""The ways in which a device fails in the middle of sound work, told apart by the text of MLX's error."""

import re
from enum import Enum


class Failure(Enum):
    """The first that matches is the one."""

    # As MLX's CPU, Metal and CUDA back ends put it.
    NO_MEMORY = r"malloc|bad_alloc|out ?of ?memory|insufficient memory"
    # The compiler is a service of the login in which the process began.
    NO_COMPILER = r"MTLCompilerService"
    # After too many errors, macOS takes no more work from a process.
    SHUT_OUT = r"SubmissionsIgnored"
    WATCHDOG = r"ImpactingInteractivity|CallbackError(Timeout|Hang)"
    # Such as work that was discarded while the GPU recovered from another program's error.
    ABORTED = r"Command buffer execution failed"

    @property
    def may_pass(self) -> bool:
        return self in (Failure.WATCHDOG, Failure.ABORTED)

    @property
    def needs_new_process(self) -> bool:
        return self in (Failure.NO_COMPILER, Failure.SHUT_OUT)


def failure_of(error: BaseException) -> Failure | None:
    if isinstance(error, MemoryError):
        return Failure.NO_MEMORY
    text = str(error) if isinstance(error, RuntimeError) else ""
    return next((failure for failure in Failure if re.search(failure.value, text, re.IGNORECASE)), None)
