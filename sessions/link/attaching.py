"""A runner in another process, which takes commands and gives events as one in this process does."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

from engine.core.errors import InputError, TillerError
from engine.core.events import Event
from sessions.link.messages import (
    Command,
    EditAnswered,
    Ended,
    Greeting,
    Mailbox,
    Pause,
    Resume,
    Stop,
    encode,
    read_messages,
)
from sessions.link.sockets import connect
from sessions.store.revisions import Edit
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, sessions_of

SECONDS_TO_START_LISTENING = 2.0
_SECONDS_TO_GREET = 5.0
_SECONDS_BETWEEN_TRIES = 0.1


class Attachment:
    def __init__(self, connection: socket.socket, messages: Iterator[Command | Event]) -> None:
        self.events = Mailbox()
        self.error: TillerError | None = None
        self._connection, self._has_left = connection, False
        self._thread = threading.Thread(target=self._hear, args=(messages,), daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        with contextlib.suppress(OSError):  # That it has gone shows in `wait`.
            self._connection.sendall(encode(command))

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the runner has ended, or this has let go of it."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def apply(self, edit: Edit) -> str:
        """Send it, and wait for its summary. Other events are dropped meanwhile."""
        self.send(edit)
        has_ended = False
        while not has_ended:
            has_ended = self.wait(_SECONDS_BETWEEN_TRIES)
            for answer in (event for event in self.events.collect() if isinstance(event, EditAnswered)):
                if not answer.accepted:
                    raise InputError(answer.text)
                return answer.text
        raise self.error or TillerError("The run stopped before it took the edit. Try again.")

    def let_go(self) -> None:
        """The run goes on."""
        self._has_left = True
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _hear(self, messages: Iterator[Command | Event]) -> None:
        ended = Ended("The run's process ended without saving.")
        for message in messages:
            if isinstance(message, Ended):
                ended = message
            elif isinstance(message, Event):
                self.events.put(message)
        if ended.error and not self._has_left:
            self.error = (InputError if ended.is_bad_input else TillerError)(ended.error)
        self._connection.close()


def attach(session: Session, patience: float = 0.0) -> Attachment | None:
    """None if no runner of this user has the session. One that has only just taken it gets `patience` seconds."""
    deadline = time.monotonic() + patience
    while session.is_locked():
        if attachment := _greeted(session):
            return attachment
        if time.monotonic() >= deadline:
            break
        time.sleep(_SECONDS_BETWEEN_TRIES)
    return None


def _greeted(session: Session) -> Attachment | None:
    if (connection := connect(session)) is None:
        return None
    connection.settimeout(_SECONDS_TO_GREET)
    messages = read_messages(connection.makefile("rb"))
    if next(messages, None) != Greeting(str(session.folder)):
        connection.close()
        return None
    connection.settimeout(None)
    return Attachment(connection, messages)


def live_session(run: Run) -> Session | None:
    return next((session for session in sessions_of(run) if session.is_locked()), None)


def steer(run: Run, command: Pause | Resume | Stop) -> Session:
    """The session that obeyed. A pause or a stop returns once the run is saved."""
    if not (session := live_session(run)):
        raise InputError(f"{run.name} is not running. `tiller list` shows what is.")
    if not (attachment := attach(session, SECONDS_TO_START_LISTENING)):
        raise InputError(f"{session.name} is in a process that takes no commands from you. Is it another user's?")
    try:
        attachment.send(command)
        if isinstance(command, Stop):
            attachment.wait()
        while isinstance(command, Pause) and session.status().state is RunState.TRAINING and not attachment.wait(0):
            time.sleep(_SECONDS_BETWEEN_TRIES)
    finally:
        attachment.let_go()
    return session
