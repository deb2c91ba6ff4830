"""Messages between a vector env and one worker."""

import contextlib
import os
import pickle
import socket
from collections.abc import Callable
from typing import Any

_CHUNK = 1 << 16


class Channel:
    """One end of a socket, on which only the newest message counts.

    Ctrl-C can cut off a message, or lose bytes that were just read. So a message stands between two random marks,
    which the reader can find again, and not after its length.

    Where the socket has a time-out, `waiting` is called each time that it passes, and ends the wait by raising.
    """

    def __init__(self, end: socket.socket, marks: tuple[bytes, bytes]) -> None:
        self.socket, (self._opening, self._closing) = end, marks

    def send(self, message: Any, waiting: Callable[[], None] = lambda: None) -> None:
        left = memoryview(b"".join((self._opening, pickle.dumps(message, pickle.HIGHEST_PROTOCOL), self._closing)))
        while left:
            try:
                left = left[self.socket.send(left) :]
            except TimeoutError:
                waiting()
                self._discard()

    def _discard(self) -> None:
        """The other end may not be reading because it is stuck in sending an answer that nobody waits for."""
        with contextlib.suppress(TimeoutError):
            while self.socket.recv(_CHUNK):
                pass

    def receive(self, waiting: Callable[[], None] = lambda: None) -> Any:
        received = bytearray()
        while not received.endswith(self._closing) or (start := received.rfind(self._opening)) < 0:
            try:
                chunk = self.socket.recv(_CHUNK)
            except TimeoutError:
                waiting()
                continue
            if not chunk:
                raise EOFError
            received += chunk
        return pickle.loads(received[start + len(self._opening) :])

    def close(self) -> None:
        self.socket.close()


def channel_pair() -> tuple[Channel, Channel]:
    marks = os.urandom(16), os.urandom(16)
    one, other = socket.socketpair()
    return Channel(one, marks), Channel(other, marks)
