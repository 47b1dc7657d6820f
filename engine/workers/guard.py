"""Ends a child with all that it started, even if Tiller itself is killed."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def end(pid: int, started: Iterable[psutil.Process]) -> None:
    """Its process group, and those that it `started`, since some may have left the group."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for process in started:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def guarding(pid: int, pipes: tuple[int, ...]) -> Iterator[None]:
    """A shell waits on a pipe that the system closes when this process dies, and then runs this file.

    A thread in the child would not do, since a call that holds the GIL stops it. The shell keeps the child's `pipes`
    open, so that the child stays until its descendants have been found.
    """
    command = ["/bin/sh", "-c", 'read _; exec "$@"', "tiller-guard", sys.executable, "-P", __file__, str(pid)]
    nothing = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=nothing, stderr=nothing, pass_fds=pipes, start_new_session=True
    ) as shell:
        yield
        shell.kill()


if __name__ == "__main__":
    end(int(sys.argv[1]), descendants(int(sys.argv[1])))
