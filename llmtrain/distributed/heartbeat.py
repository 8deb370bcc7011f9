"""Noticing that a rank has failed, and telling all the others the first cause.

Each rank watches a socket to each of its neighbours in the tree, which the kernel closes however a rank dies, and
passes news on. Collectives cannot do this: NCCL waits for a dead peer until it times out, and gloo names no rank.
"""

import math
import selectors
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from llmtrain.distributed.link import Link

# A death makes the survivors' collectives fail too, and their reports can arrive before the news of it.
_SECONDS_TO_COLLECT = 0.5
_SECONDS_FOR_NEWS = 2.0
_SECONDS_BETWEEN_PROGRESS = 0.4


@dataclass(frozen=True)
class Member:
    rank: int
    node: str
    local_rank: int


@dataclass(frozen=True)
class Cause:
    status: int
    message: str
    lost: Member | None = None
    noticed_at: float = field(default_factory=time.time)

    @staticmethod
    def loss_of(member: Member) -> "Cause":
        return Cause(
            1,
            f"Rank {member.rank} was lost on node {member.node}: it was killed, ran out of memory, or the node went "
            "down. The same command resumes from the last checkpoint.",
            member,
        )

    def precedes(self, other: "Cause") -> bool:
        return (self.lost is None, self.noticed_at) < (other.lost is None, other.noticed_at)


class Heartbeat:
    def __init__(self, links: dict[Member, Link], other_links: list[Link]) -> None:
        """`other_links` are shut after a failure, so that no thread waits on them for ever."""
        self.on_failure: Callable[[Cause], None] | None = None
        """Called from another thread, with the first cause. It may end the process."""
        self.progress = 0
        """Grows while any rank calls `announce_progress`."""
        self._links, self._other_links = links, other_links
        self._cause: Cause | None = None
        self._announced_at = -math.inf
        self._lock, self._heard, self._settled = threading.Lock(), threading.Event(), threading.Event()
        threading.Thread(target=self._listen, name="llmtrain-heartbeat", daemon=True).start()

    def announce_start(self) -> None:
        self._send("started")

    def announce_end(self) -> None:
        """Until the next start, this rank may exit without being taken for lost."""
        self._send("ended")

    def announce_progress(self, source: Member | None = None) -> None:
        """However many ranks announce it, each passes on only a few messages a second."""
        self.progress += 1
        if time.monotonic() - self._announced_at >= _SECONDS_BETWEEN_PROGRESS:
            self._announced_at = time.monotonic()
            self._send("progress", but_to=source)

    def fail(self, cause: Cause) -> Cause:
        """Report a failure to all ranks. Returns the first cause, which may be another's."""
        self._spread(cause)
        self._settled.wait()
        return self._cause or cause

    def explain_silence(self, neighbour: Member) -> Cause:
        """Why another link to that neighbour broke. It may only have left because of a failure elsewhere."""
        self._heard.wait(_SECONDS_FOR_NEWS)
        return self.fail(self._cause or Cause.loss_of(neighbour))

    def _listen(self) -> None:
        may_leave: set[Member] = set()
        with selectors.DefaultSelector() as selector:
            for member, link in self._links.items():
                selector.register(link.socket, selectors.EVENT_READ, member)
            while selector.get_map():
                for key, _ in selector.select():
                    member = key.data
                    try:
                        message = self._links[member].receive()
                    except OSError:
                        selector.unregister(key.fileobj)
                        if member not in may_leave:
                            self._spread(Cause.loss_of(member))
                        continue
                    if message == "progress":
                        self.announce_progress(member)
                    elif message == "started":
                        may_leave.discard(member)
                    else:
                        may_leave.add(member)
                        if isinstance(message, Cause):
                            self._spread(message)

    def _spread(self, cause: Cause) -> None:
        """Also back to where it came from: each neighbour then knows why this rank is about to leave."""
        with self._lock:
            if self._cause is None or cause.precedes(self._cause):
                self._cause = cause
                self._send(cause)
            if not self._heard.is_set():
                self._heard.set()
                threading.Thread(target=self._settle, name="llmtrain-failure", daemon=True).start()

    def _settle(self) -> None:
        time.sleep(_SECONDS_TO_COLLECT)
        try:
            if self._cause and (on_failure := self.on_failure):
                on_failure(self._cause)
        finally:
            self._settled.set()
            for link in self._other_links:
                link.shut()

    def _send(self, message: object, but_to: Member | None = None) -> None:
        for member, link in self._links.items():
            if member != but_to:
                with suppress(OSError):
                    link.send(message)
