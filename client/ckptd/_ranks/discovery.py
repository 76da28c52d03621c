"""Tells rank 0's sidecar which other sidecars the ranks use. It works in the background, as `save` must not wait."""

import json
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from google.protobuf import json_format

from ckptd_proto import PROTOCOL, places, wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub

from .. import _threads
from .._exceptions import CkptdError, Timeout, Unavailable
from .._log import log
from .._rpc.connection import Options, Sidecar
from .._rpc.held import ENDLESS, HeldCall
from .exchange import Roll, peek, poll
from .group import Store, store_errors
from .rendezvous import Rendezvous

_PAUSE = 0.1
_TRIES = 5


class PeerDiscovery:
    """Each rank checks in through torch's store, on a thread of its own, and rank 0 gathers their entries."""

    def __init__(self, sidecar: Sidecar, rendezvous: Rendezvous) -> None:
        self.error: Exception | None = None
        # The error, if it says that the ranks' sidecars can't work together at all.
        self.refusal: Exception | None = None
        self._on_refusal: Callable[[], None] = lambda: None
        # How other nodes reach this rank's sidecar, if there are any.
        self.own: pb.Contact | None = None
        self._sidecar = sidecar
        self.group = rendezvous.group.without_store()
        self._members: dict[str, pb.Member] = {}
        self._writer: pb.Writer | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        if store := rendezvous.group.store:
            key = rendezvous.prefix + "team/"
            # Other ranks may be minutes late. The sidecar must not exit as idle, nor lose its port in a restart.
            self._staying = HeldCall(sidecar, "keeping the sidecar", self._stay)
            self._thread = _threads.start_daemon("discovery", lambda: self._run(store, key))

    def _run(self, store: Store, key: str) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                with store_errors():
                    (self._check_in if self.group.rank else self._gather)(store, key)
                return
            except Exception as error:
                if self._closed.is_set():
                    return
                failure = _threads.as_failure("finding the other ranks' sidecars", error)
                # ckptd's own errors come after their own waits. Any other may pass.
                if failure is error or not tries_left or self._closed.wait(_PAUSE):
                    self.error = failure
                    log.error("rank %d could not join the others: %s", self.group.rank, error)
                    return

    def _refuse(self, error: Exception) -> NoReturn:
        self.refusal = error
        self._on_refusal()
        raise error

    def _await(self, done: Callable[[], bool], lookers: int) -> None:
        if not poll(done, math.inf, lookers, self._closed):
            raise CkptdError("this Checkpointer is closed.")

    def _introduce(self, toward: str, remote: bool) -> pb.Contact:
        request = pb.IntroduceRequest(toward=toward, remote=remote)
        return self._sidecar.call(lambda stub, options: stub.Introduce(request, **options))

    def _check_in(self, store: Store, key: str) -> None:
        hello = self._sidecar.hello
        self._await(lambda: store.check([key + "leader"]), self.group.size)
        node, network, url = json.loads(peek(store, key + "leader"))
        entry: dict[str, Any] = {"remote": network != hello.network, "protocol": PROTOCOL}
        if url != hello.store:
            serves = f"rank 0's sidecar serves {url}, and this rank's {hello.store}"
            self._refuse(ValueError(f"{serves}. Give all the same store."))
        if node != hello.node:
            self.own = self._introduce(os.environ.get("MASTER_ADDR", ""), entry["remote"])
            entry["contact"] = json_format.MessageToDict(self.own)
        Roll(store, key + "entries", self.group.size).sign(self.group.rank, entry)

    def _gather(self, store: Store, key: str) -> None:
        hello = self._sidecar.hello
        store.set(key + "leader", json.dumps([hello.node, hello.network, hello.store]))
        members = {hello.node: pb.Member(contact=pb.Contact(node=hello.node), ranks=[0])}
        roll, told, last_news = Roll(store, key + "entries", self.group.size), 1, time.monotonic()

        def has_all() -> bool:
            nonlocal told, last_news
            for rank in roll.read():
                self._admit(members, rank, roll.values[rank])
                last_news = time.monotonic()
            is_complete = len(roll.values) == self.group.size - 1
            # While ranks are missing, the sidecar still hears of the others, so that it can name the absent ones.
            if is_complete or (len(members) > told and time.monotonic() - last_news >= _PAUSE):
                told = len(members)
                self._publish(members)
            return is_complete

        self._await(has_all, roll.lookers)

    def _admit(self, members: dict[str, pb.Member], rank: int, entry: dict[str, Any]) -> None:
        if (protocol := entry.get("protocol", 0)) != PROTOCOL:
            self._refuse(Unavailable(wire.other_release("rank 0", f"rank {rank}", protocol)))
        own_node = next(iter(members))
        node = entry["contact"]["node"] if "contact" in entry else own_node
        if node not in members:
            members[node] = pb.Member(contact=(contact := json_format.ParseDict(entry["contact"], pb.Contact())))
            if self.own is None or (entry["remote"] and places.is_loopback(places.host_port(self.own.address)[0])):
                self.own = self._introduce(places.host_port(contact.address)[0], entry["remote"])
                members[own_node].contact.CopyFrom(self.own)
        members[node].ranks.append(rank)

    def _publish(self, members: dict[str, pb.Member]) -> None:
        with self._lock:
            self._members = {node: pb.Member(contact=m.contact, ranks=m.ranks) for node, m in members.items()}
            if self._writer:
                self._sidecar.call(self._join)

    def _join(self, stub: SidecarStub, options: Options) -> None:
        if self._writer and self._members:
            stub.Join(pb.JoinRequest(writer=self._writer, members=self._members.values()), **options)

    def serve(self, writer: pb.Writer, on_refusal: Callable[[], None]) -> None:
        """From now on, send Join for this attempt whenever more nodes are known."""
        self._writer, self._on_refusal = writer, on_refusal

    def _reopen_port(self, stub: SidecarStub, options: Options) -> None:
        """Have the sidecar listen where the others were told that it does, in case it has been restarted since."""
        if self.own:
            stub.Introduce(pb.IntroduceRequest(previous=self.own), **options)

    def _stay(self, stub: SidecarStub, options: Options) -> object:
        self._reopen_port(stub, options)
        return stub.Stay.future(pb.Empty(), **options | ENDLESS)

    def remind(self, stub: SidecarStub, options: Options) -> None:
        """Tell the sidecar again where it listens and whom it leads, in case it was restarted without its buffer."""
        self._reopen_port(stub, options)
        with self._lock:
            self._join(stub, options)

    def assemble(self) -> None:
        """Wait until this rank has checked in, or on rank 0 until all have, and until its sidecar can be reached."""
        if self._thread:
            self._thread.join(timeout := self._sidecar.timeout)
            if self._thread.is_alive():
                raise Timeout(f"the ranks did not find each other's sidecars within {timeout:g} s.")
        if self.error:
            raise self.error
        if self.own:
            self._sidecar.call(self._reopen_port)

    @property
    def members(self) -> list[pb.Member]:
        """On rank 0, all sidecars with their ranks."""
        return list(self._members.values())

    @property
    def peers(self) -> list[pb.Contact]:
        """On rank 0, the other sidecars."""
        return [member.contact for member in self.members if 0 not in member.ranks]

    def close(self) -> None:
        self._closed.set()
        # A thread that is inside torch's store when Python exits aborts the process.
        if self._thread:
            self._thread.join(1.0)
            self._staying.end()
