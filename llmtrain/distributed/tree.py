"""Connects the ranks as a tree, for collectives on the host. Each rank talks to at most five others."""

import hmac
import json
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, Protocol, TypeVar

from llmtrain.distributed.heartbeat import Heartbeat, Member
from llmtrain.distributed.link import SIGNATURE_BYTES, Link, read_exactly, sign
from llmtrain.errors import failure_from_status

Value = TypeVar("Value")

FAN_OUT = 4
LOOPBACK = "127.0.0.1"
_HEARTBEAT, _MAIN, _BACKGROUND = _PURPOSES = range(3)
_HELLO = struct.Struct("!IB")  # A child's rank, and the link's purpose.
_HELLO_TIMEOUT_SECONDS = 10

Links = dict[Member, Link]


class Store(Protocol):
    """The key-value store in which a parent publishes its address and key. `get` waits until the name is set."""

    def set(self, name: str, value: str, /) -> None: ...
    def get(self, name: str, /) -> bytes: ...
    def delete_key(self, name: str, /) -> object: ...


class Channel:
    """Collectives for one thread. They have no timeout, since ranks wait in them for work of any length."""

    def __init__(self, rank: int, links: Links, heartbeat: Heartbeat) -> None:
        self._rank, self._links, self._heartbeat = rank, links, heartbeat
        self._parent = next((member for member in links if member.rank < rank), None)
        self._children = [member for member in links if member.rank > rank]

    def any(self, *flags: bool) -> list[bool]:
        """Return for each flag whether some rank has set it."""
        mine = [bool(flag) for flag in flags]
        return self.all_reduce(mine, lambda ours, theirs: [a or b for a, b in zip(ours, theirs, strict=True)])

    def first(self, value: Value | None) -> tuple[int, Value] | None:
        """Return the lowest rank whose value is not None, and that value."""
        mine = None if value is None else (self._rank, value)
        return self.all_reduce(mine, lambda *both: min(filter(None, both), key=lambda one: one[0], default=None))

    def gather(self, value: Value) -> list[Value]:
        by_rank = self.all_reduce({self._rank: value}, lambda ours, theirs: ours | theirs)
        return [by_rank[rank] for rank in range(len(by_rank))]

    def all_reduce(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for child in self._children:
            with self._link_to(child) as link:
                value = combine(value, link.receive())
        if self._parent:
            with self._link_to(self._parent) as link:
                link.send(value)
        return self.broadcast(value)

    def broadcast(self, value: Value) -> Value:
        """Return rank 0's value."""
        if self._parent:
            with self._link_to(self._parent) as link:
                value = link.receive()
        for child in self._children:
            with self._link_to(child) as link:
                link.send(value)
        return value

    @contextmanager
    def _link_to(self, member: Member) -> Iterator[Link]:
        try:
            yield self._links[member]
        except OSError:
            cause = self._heartbeat.explain_broken_link(member)
            raise failure_from_status(cause.status, cause.message) from None


@dataclass(frozen=True)
class Tree:
    me: Member
    heartbeat: Heartbeat
    main: Channel
    background: Channel

    @staticmethod
    def join(me: Member, world_size: int, store: Store, address: str, seconds: float) -> "Tree":
        """Connect to the parent and the children. The children reach this rank at `address`, only until all connect."""
        children = range(FAN_OUT * me.rank + 1, min(FAN_OUT * (me.rank + 1) + 1, world_size))
        links: list[Links] = [{} for _ in _PURPOSES]
        with ExitStack() as stack:
            if children:
                listener, key = stack.enter_context(_listener(address)), secrets.token_bytes(32)
                entry = {"member": asdict(me), "address": [address, listener.getsockname()[1]], "key": key.hex()}
                store.set(f"tree/{me.rank}", json.dumps(entry))
            if me.rank:
                _connect_to_parent(me, json.loads(store.get(f"tree/{(me.rank - 1) // FAN_OUT}")), links, seconds)
            if children:
                _accept_children(children, listener, key, links, seconds)
                store.delete_key(f"tree/{me.rank}")
        heartbeat = Heartbeat(links[_HEARTBEAT], [*links[_MAIN].values(), *links[_BACKGROUND].values()])
        return Tree(me, heartbeat, *(Channel(me.rank, links[purpose], heartbeat) for purpose in (_MAIN, _BACKGROUND)))


def _listener(address: str) -> socket.socket:
    if address == LOOPBACK:
        return socket.create_server((LOOPBACK, 0))
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=family == socket.AF_INET6)


def _connect_to_parent(me: Member, entry: dict[str, Any], links: list[Links], seconds: float) -> None:
    parent, key, (host, port) = Member(**entry["member"]), bytes.fromhex(entry["key"]), entry["address"]
    try:
        for purpose in _PURPOSES:
            connection, hello = socket.create_connection((host, port), seconds), _HELLO.pack(me.rank, purpose)
            connection.sendall(hello + sign(key, hello))
            links[purpose][parent] = link = Link(connection, sign(key, b"link" + hello), is_parent=False)
            link.send(me)
    except OSError as error:
        raise ConnectionError(
            f"node {me.node} cannot reach rank {parent.rank} on node {parent.node} at {host}:{port} ({error})"
        ) from None


def _accept_children(children: range, listener: socket.socket, key: bytes, links: list[Links], seconds: float) -> None:
    awaited = {_HELLO.pack(child, purpose) for child in children for purpose in _PURPOSES}
    deadline = time.monotonic() + seconds
    while awaited:
        listener.settimeout(max(deadline - time.monotonic(), 0.001))
        try:
            connection = listener.accept()[0]
        except TimeoutError:
            raise TimeoutError(f"rank {_HELLO.unpack(min(awaited))[0]} did not come in {seconds:.0f} s") from None
        if (hello := _read_hello(connection, key)) not in awaited:
            connection.close()
            continue
        awaited.remove(hello)
        link = Link(connection, sign(key, b"link" + hello), is_parent=True)
        links[_HELLO.unpack(hello)[1]][link.receive()] = link


def _read_hello(connection: socket.socket, key: bytes) -> bytes:
    """Read a child's greeting. Return b"" if it is not signed by one of this job's ranks."""
    connection.settimeout(_HELLO_TIMEOUT_SECONDS)
    with suppress(OSError):
        hello = read_exactly(connection, _HELLO.size)
        if hmac.compare_digest(read_exactly(connection, SIGNATURE_BYTES), sign(key, hello)):
            return hello
    return b""
