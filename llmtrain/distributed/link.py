"""A socket between two ranks that carries objects, each checked against a shared key before it is unpickled."""

import hmac
import itertools
import pickle
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# A node that has lost power or its network closes nothing; probes notice after about 45 s of silence. The kernel
# answers them, so a rank that is busy or suspended is not mistaken for dead.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}
_LENGTH_BYTES = 8
SIGNATURE_BYTES = 32


def sign(key: bytes, content: bytes) -> bytes:
    return hmac.digest(key, content, "sha256")


def read_exactly(connection: socket.socket, size: int) -> bytes:
    content = bytearray()
    while len(content) < size:
        if not (part := connection.recv(min(size - len(content), 1 << 20))):
            raise ConnectionError("the other end has closed the connection")
        content += part
    return bytes(content)


def _signer(key: bytes) -> Callable[[bytes], bytes]:
    """Return a function that signs one direction's messages. It numbers them, so none can be replayed or reflected."""
    numbers = itertools.count(1)
    return lambda content: sign(key, next(numbers).to_bytes(8, "big") + content)


class Link:
    """Any thread may send, and one may receive. Both raise `OSError` once the link is broken."""

    def __init__(self, connection: socket.socket, key: bytes, *, is_parent: bool) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.socket = connection
        down, up = _signer(sign(key, b"down")), _signer(sign(key, b"up"))
        self._sign_sent, self._sign_received = (down, up) if is_parent else (up, down)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        content = pickle.dumps(message)
        length = len(content).to_bytes(_LENGTH_BYTES, "big")
        with self._sending:
            self.socket.sendall(length + self._sign_sent(length) + content + self._sign_sent(content))

    def receive(self) -> Any:
        length = int.from_bytes(self._read_signed(_LENGTH_BYTES), "big")
        return pickle.loads(self._read_signed(length))

    def shut(self) -> None:
        """Shut the socket down, which wakes any thread that is waiting on it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read_signed(self, size: int) -> bytes:
        signed = read_exactly(self.socket, size + SIGNATURE_BYTES)
        if not hmac.compare_digest(signed[size:], self._sign_received(signed[:size])):
            raise ConnectionError("a message was not signed with the job's key")
        return signed[:size]
