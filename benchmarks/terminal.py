"""A program on a pseudo-terminal, driven by keys and read by what it draws."""

import contextlib
import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Sequence

TILLER = (sys.executable, "-m", "tiller")

_CODES = re.compile(rb"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07]*\x07)")
_LOG_IN = "import os, sys; os.login_tty(os.dup(0)); os.execvp(sys.argv[1], sys.argv[1:])"
_MOST_BYTES_KEPT = 1 << 20


class Terminal:
    def __init__(self, command: Sequence[object], size: tuple[int, int] = (120, 36), controlling: bool = True) -> None:
        """One that is not the program's `controlling` terminal sends no signal when it closes."""
        self._ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        environment = os.environ | {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
        self.process = subprocess.Popen(
            [*([sys.executable, "-S", "-c", _LOG_IN] if controlling else []), *map(str, command)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env={name: value for name, value in environment.items() if name not in ("COLUMNS", "LINES")},
            start_new_session=not controlling,
        )
        self._theirs, self.bytes_read = theirs, 0
        self._drawn, self._is_open = b"", True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def text(self) -> str:
        """All that was drawn since the last key."""
        return _CODES.sub(b"", self._drawn).decode(errors="replace")

    def press(self, keys: str) -> None:
        self._drawn = b""
        os.write(self._ours, keys.encode())

    def sees(self, pattern: str, seconds: float = 60) -> float:
        """How long that took."""
        started, searched = time.monotonic(), None
        while True:
            if searched is not (drawn := self._drawn) and re.search(pattern, self.text):
                return time.monotonic() - started
            if time.monotonic() - started > seconds:
                raise TimeoutError(f"{pattern!r} was never drawn. The last was:\n{self.text[-3000:]}")
            searched = drawn
            time.sleep(0.003)

    def stall(self) -> None:
        """Take no more output, as when a link has died and no one has noticed yet."""
        termios.tcflow(self._theirs, termios.TCOOFF)

    def hang_up(self) -> None:
        if self._is_open:
            self._is_open = False
            self._reader.join()
            os.close(self._ours)
            os.close(self._theirs)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.hang_up()

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while self._is_open:
                if select.select([self._ours], [], [], 0.05)[0]:
                    if not (chunk := os.read(self._ours, 1 << 16)):
                        return
                    self.bytes_read += len(chunk)
                    self._drawn = self._drawn[-_MOST_BYTES_KEPT:] + chunk
