"""Lets other processes send a runner commands and follow its events. None of them can make it wait."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from engine.core.errors import InputError, TillerError
from engine.core.events import Event
from sessions.link.messages import (
    Command,
    Ended,
    Greeting,
    Left,
    Mailbox,
    StatusChanged,
    Transient,
    encode,
    read_messages,
)
from sessions.link.sockets import listen, stop_listening
from sessions.store.session import Session

_SECONDS_BETWEEN_SENDS = 0.05
_SECONDS_BETWEEN_LOOKS = 5.0
_SECONDS_TO_SAY_GOODBYE = 1.0


class Server:
    def __init__(self, session: Session, send: Callable[[Command], None]) -> None:
        self._session, self._send = session, send
        self._lock = threading.Lock()
        self._clients: dict[Mailbox, threading.Thread] = {}
        # What a newcomer cannot read from the logs.
        self._latest: dict[type[Event], Event] = {}
        self._closing = threading.Event()

    @property
    def has_clients(self) -> bool:
        return bool(self._clients)

    @contextlib.contextmanager
    def accepting(self) -> Iterator[None]:
        """Only the holder of the session's lock may."""
        listener = listen(self._session)
        waker, woken = socket.socketpair()
        acceptor = threading.Thread(target=self._accept, args=(listener, woken), daemon=True)
        acceptor.start()
        try:
            yield
        finally:
            waker.close()
            acceptor.join()

    def publish(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, StatusChanged | Transient):
                self._latest[type(event)] = event
            for mailbox in self._clients:
                mailbox.put(event)

    def close(self, error: TillerError | None) -> None:
        self.publish(Ended(str(error or ""), isinstance(error, InputError)))
        self._closing.set()
        for sender in list(self._clients.values()):
            sender.join(_SECONDS_TO_SAY_GOODBYE)

    def _accept(self, listener: socket.socket, woken: socket.socket) -> None:
        while woken not in (ready := select.select([listener, woken], [], [], _SECONDS_BETWEEN_LOOKS)[0]):
            with contextlib.suppress(OSError):
                if ready:
                    self._welcome(listener.accept()[0])
                elif not Path(listener.getsockname()).exists():  # Systems clear old files out of /tmp.
                    stale, listener = listener, listen(self._session)
                    stale.close()
        woken.close()
        stop_listening(self._session, listener)

    def _welcome(self, connection: socket.socket) -> None:
        mailbox = Mailbox()
        sender = threading.Thread(target=self._tell, args=(connection, mailbox), daemon=True)
        with self._lock:
            for event in (Greeting(str(self._session.folder)), *self._latest.values()):
                mailbox.put(event)
            self._clients[mailbox] = sender
            sender.start()
        threading.Thread(target=self._hear, args=(connection, mailbox), daemon=True).start()

    def _tell(self, connection: socket.socket, mailbox: Mailbox) -> None:
        with contextlib.suppress(OSError):
            is_last = False
            while not is_last and mailbox in self._clients:
                is_last = self._closing.wait(_SECONDS_BETWEEN_SENDS)
                connection.sendall(b"".join(map(encode, mailbox.collect())))
            connection.shutdown(socket.SHUT_RDWR)

    def _hear(self, connection: socket.socket, mailbox: Mailbox) -> None:
        with connection, connection.makefile("rb") as stream:
            for message in read_messages(stream):
                if not isinstance(message, Event):
                    self._send(message)
            with self._lock:
                del self._clients[mailbox]
        self._send(Left())
