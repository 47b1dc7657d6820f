"""Where a live run listens. The session holds only the socket's address.

macOS allows a socket's path 104 bytes, which a session's folder may exceed, and deletes `$TMPDIR`'s files or names it
differently from login to login. So the socket is in a new folder under /tmp that only its owner can enter.
"""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

from sessions.store.session import Session

_PREFIX, _NAME = "tiller-", "socket"


def listen(session: Session) -> socket.socket:
    _remove_a_dead_ones(session)
    path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir="/tmp")) / _NAME
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen()
        session.address_path.unlink(missing_ok=True)
        session.address_path.write_text(str(path))
    except OSError:
        listener.close()
        _remove(path)
        raise
    return listener


def stop_listening(session: Session, listener: socket.socket) -> None:
    _remove(Path(listener.getsockname()))
    listener.close()
    with contextlib.suppress(OSError):
        session.address_path.unlink()


def connect(session: Session) -> socket.socket | None:
    """None unless a process of this user listens."""
    if (path := _own_socket(session)) is None:
        return None
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(path))
    except OSError:
        connection.close()
        return None
    return connection


def _own_socket(session: Session) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        path = Path(session.address_path.read_text())
        is_tillers = path.name == _NAME and path.parent.name.startswith(_PREFIX) and path.is_socket()
        return path if is_tillers and path.stat().st_uid == os.getuid() else None
    return None


def _remove_a_dead_ones(session: Session) -> None:
    if connection := connect(session):  # This session is a copy, and its original is still going.
        connection.close()
    elif path := _own_socket(session):
        _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()
