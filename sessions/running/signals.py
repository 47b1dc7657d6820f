"""Turns the signals that would end the process into a chance to save, and notices that the terminal has gone."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SECONDS_BETWEEN_LOOKS = 0.25


@contextmanager
def on_termination(save: Callable[[str], None], hang_up: Callable[[], None] | None = None) -> Iterator[None]:
    """Call `save` with the signal's name. A second Ctrl-C ends the process at once.

    With `hang_up`, that is called instead, once and on another thread, when the terminal goes away.
    """
    is_gone, is_over = threading.Event(), threading.Event()
    terminals = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]

    def handle(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        if number == signal.SIGHUP and hang_up:
            # One follows a hang-up, and Textual would take it as a cue to set the terminal up again.
            signal.signal(signal.SIGCONT, lambda *_: None)
            is_gone.set()
        else:
            save(signal.Signals(number).name)

    def watch(hang_up: Callable[[], None]) -> None:
        # A terminal that is not this process's controlling one closes with no signal.
        while not is_gone.is_set() and all(map(os.isatty, terminals)):
            if is_over.is_set():
                return
            is_over.wait(_SECONDS_BETWEEN_LOOKS)
        _replace(terminals)
        hang_up()

    # A hang-up that `nohup` has set to be ignored stays ignored.
    is_ignored = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_ignored)]
    previous = {number: signal.signal(number, handle) for number in numbers}
    watcher = threading.Thread(target=watch, args=(hang_up,), daemon=True)
    if hang_up:
        watcher.start()
    try:
        yield
    finally:
        is_over.set()
        if hang_up:
            watcher.join()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _replace(terminals: list[int]) -> None:
    """Input becomes a pipe that never has anything: at the end of a file, a reader would spin."""
    for descriptor in terminals:
        os.dup2(os.open(os.devnull, os.O_WRONLY) if descriptor else os.pipe()[0], descriptor)
