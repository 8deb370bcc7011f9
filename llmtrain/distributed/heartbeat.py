"""Detects that a rank has failed, and tells all the others the root cause.

Each rank watches a socket to each neighbour in the tree, which the kernel closes however a rank dies, and forwards
failures. Collectives cannot do this: NCCL waits for a dead peer until it times out, and gloo names no rank.
"""

import math
import selectors
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from llmtrain.distributed.link import Link

# When a rank dies the others' collectives fail too, and those reports can arrive before the report of the death.
_COLLECT_SECONDS = 0.5
_CAUSE_WAIT_SECONDS = 2.0
_PROGRESS_INTERVAL_SECONDS = 0.4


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
        reason = "it was killed, ran out of memory, or the node went down"
        remedy = "The same command resumes from the last checkpoint."
        return Cause(1, f"Rank {member.rank} was lost on node {member.node}: {reason}. {remedy}", member)

    def precedes(self, other: "Cause") -> bool:
        return (self.lost is None, self.noticed_at) < (other.lost is None, other.noticed_at)


class Heartbeat:
    def __init__(self, links: dict[Member, Link], other_links: list[Link]) -> None:
        """`other_links` are shut after a failure, so that no thread waits on them for ever."""
        self.on_failure: Callable[[Cause], None] | None = None
        """Called from another thread, with the root cause. It may end the process."""
        self.progress = 0
        """A counter that grows while any rank calls `announce_progress`."""
        self._links, self._other_links = links, other_links
        self._cause: Cause | None = None
        self._announced_at = -math.inf
        self._lock = threading.Lock()
        self._has_cause, self._cause_is_final = threading.Event(), threading.Event()
        threading.Thread(target=self._listen, name="llmtrain-heartbeat", daemon=True).start()

    def announce_start(self) -> None:
        self._send("started")

    def announce_end(self) -> None:
        """Allow this rank to exit without being reported as lost, until the next `announce_start`."""
        self._send("ended")

    def announce_progress(self, source: Member | None = None) -> None:
        """Tell all ranks that this one is making progress. Each rank forwards only a few such messages per second."""
        self.progress += 1
        if time.monotonic() - self._announced_at >= _PROGRESS_INTERVAL_SECONDS:
            self._announced_at = time.monotonic()
            self._send("progress", exclude=source)

    def fail(self, cause: Cause) -> Cause:
        """Report a failure to all ranks. Returns the root cause, which may come from another rank."""
        self._propagate(cause)
        self._cause_is_final.wait()
        return self._cause or cause

    def explain_broken_link(self, neighbour: Member) -> Cause:
        """Return why a link to `neighbour` broke. It may have exited only because of a failure elsewhere."""
        self._has_cause.wait(_CAUSE_WAIT_SECONDS)
        return self.fail(self._cause or Cause.loss_of(neighbour))

    def _listen(self) -> None:
        may_exit: set[Member] = set()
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
                        if member not in may_exit:
                            self._propagate(Cause.loss_of(member))
                        continue
                    if message == "progress":
                        self.announce_progress(member)
                    elif message == "started":
                        may_exit.discard(member)
                    else:
                        may_exit.add(member)
                        if isinstance(message, Cause):
                            self._propagate(message)

    def _propagate(self, cause: Cause) -> None:
        """Send a cause to all neighbours, its sender included, so that each knows why this rank is about to exit."""
        with self._lock:
            if self._cause is None or cause.precedes(self._cause):
                self._cause = cause
                self._send(cause)
            if not self._has_cause.is_set():
                self._has_cause.set()
                threading.Thread(target=self._finalise_cause, name="llmtrain-failure", daemon=True).start()

    def _finalise_cause(self) -> None:
        time.sleep(_COLLECT_SECONDS)
        try:
            if self._cause and (on_failure := self.on_failure):
                on_failure(self._cause)
        finally:
            self._cause_is_final.set()
            for link in self._other_links:
                link.shut()

    def _send(self, message: object, exclude: Member | None = None) -> None:
        for member, link in self._links.items():
            if member != exclude:
                with suppress(OSError):
                    link.send(message)
