"""A socket from every rank to the first. The kernel closes it however a rank dies, and all are told the first cause.

Collectives cannot do this: NCCL waits for a dead peer until it times out, and gloo's errors name no rank.
"""

import json
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

# A death makes the survivors' collectives fail too, and their reports can arrive before the news of it.
_SECONDS_TO_COLLECT = 0.5
_SECONDS_FOR_A_VERDICT = 10
# A node that has lost power or its network closes nothing; probes notice after about 45 s of silence.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


@dataclass(frozen=True)
class Verdict:
    status: int
    message: str
    lost_rank: int | None = None

    @staticmethod
    def on_loss_of(rank: int) -> "Verdict":
        return Verdict(
            1,
            f"Rank {rank} was lost: it was killed, ran out of memory, or its node went down. "
            "The same command resumes from the last checkpoint.",
            rank,
        )


class _Line:
    """JSON objects, one a line, over a socket that notices a silent peer."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.socket = connection
        self._reader = connection.makefile("rb", buffering=0)

    def send(self, message: dict[str, Any]) -> None:
        with suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any] | None:
        """None when the other end is gone."""
        with suppress(OSError, ValueError):
            message = json.loads(self._reader.readline(1 << 20))
            return message if isinstance(message, dict) else None
        return None

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.socket.close()


class Hub:
    """A thread of the first rank that hears from all ranks."""

    def __init__(self, listener: socket.socket, world_size: int) -> None:
        self._listener, self._world_size = listener, world_size
        self._token = secrets.token_hex(16)
        self._lines: dict[int, _Line] = {}

    @staticmethod
    def start(host: str, world_size: int) -> tuple[int, str]:
        """Returns the port, and the token that a rank must show."""
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        address = host if host in ("127.0.0.1", "localhost", "::1") else ""
        hub = Hub(socket.create_server((address, 0), family=family, backlog=world_size), world_size)
        port = hub._listener.getsockname()[1]
        threading.Thread(target=hub._serve, name="llmtrain-hub", daemon=True).start()
        return port, hub._token

    def _serve(self) -> None:
        self._admit_ranks()
        verdict = self._first_cause()
        for rank in sorted(self._lines, reverse=True):  # Our own rank last: it exits, and takes this thread along.
            if verdict:
                self._lines[rank].send(asdict(verdict))
            self._lines[rank].close()

    def _admit_ranks(self) -> None:
        with self._listener:
            while len(self._lines) < self._world_size:
                line = _Line(self._listener.accept()[0])
                line.socket.settimeout(_SECONDS_FOR_A_VERDICT)
                hello = line.receive()
                if hello and hello.get("token") == self._token:
                    self._lines[hello["rank"]] = line
                else:
                    line.close()

    def _first_cause(self) -> Verdict | None:
        """None when every rank has said goodbye."""
        verdicts: list[Verdict] = []
        deadline = None
        with selectors.DefaultSelector() as selector:
            for rank, line in self._lines.items():
                selector.register(line.socket, selectors.EVENT_READ, rank)
            while selector.get_map() and (deadline is None or time.monotonic() < deadline):
                for key, _ in selector.select(deadline and deadline - time.monotonic()):
                    selector.unregister(key.fileobj)
                    message = self._lines[key.data].receive()
                    if message != {}:
                        verdicts.append(Verdict(**message) if message else Verdict.on_loss_of(key.data))
                        deadline = deadline or time.monotonic() + _SECONDS_TO_COLLECT
        return min(verdicts, key=lambda verdict: verdict.lost_rank is None, default=None)


class Lifeline:
    """A rank's end. `leave` is called, from another thread, when any rank fails; it must end the process."""

    def __init__(self, host: str, port: int, token: str, rank: int, leave: Callable[[Verdict], None]) -> None:
        self._line = _Line(socket.create_connection((host, port)))
        self._line.send({"token": token, "rank": rank})
        self._leave, self._closing = leave, False
        self._listening = threading.Thread(target=self._listen, name="llmtrain-lifeline", daemon=True)
        self._listening.start()

    def fail(self, status: int, message: str) -> NoReturn:
        """Report this rank's failure, and wait to be ended with the first cause, which may be another's."""
        verdict = Verdict(status, message)
        self._line.send(asdict(verdict))
        self._listening.join(_SECONDS_FOR_A_VERDICT)
        self._leave(verdict)
        raise AssertionError("leave() must end the process")

    def close(self, barrier: Callable[[], None]) -> None:
        """Say goodbye. After the barrier every rank has, so the hub's going away means nothing."""
        self._closing = True
        self._line.send({})
        try:
            barrier()
        except RuntimeError:  # A rank died on the last stretch, and the verdict is on its way.
            self._listening.join(_SECONDS_FOR_A_VERDICT)
            raise
        self._line.close()

    def _listen(self) -> None:
        message = self._line.receive()
        if message or not self._closing:
            self._leave(Verdict(**message) if message else Verdict.on_loss_of(0))
