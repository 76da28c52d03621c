"""Whatever speaks another protocol is refused in one line, which names the side to upgrade."""

import asyncio
import types
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import ckptd
from ckptd_proto import PROTOCOL, wire
from ckptd_proto.v1 import sidecar_pb2 as pb
from ckptd_proto.v1.sidecar_pb2_grpc import SidecarStub
from ckptd_service.core.records import Contact
from ckptd_service.errors import PeerError
from ckptd_service.node.peers import protocol
from ckptd_service.node.peers.calls import Peers
from support.processes import cli, error_of

# ckptd 0.1 sends no number.
OTHERS = pytest.mark.parametrize("theirs", [0, PROTOCOL + 1])


def to_upgrade(message):
    assert "\n" not in message.strip()
    return message.partition(". Upgrade ")[2].partition(", so that")[0]


def number(theirs):
    return [(wire.PROTOCOL_KEY, str(theirs))] if theirs else []


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, timeout=30, **options)
    return caught.value.details()


def test_a_sidecar_refuses_another_client_and_another_peer(serve):
    """The bulk port needs no check, as it takes only tickets that the peer port has given."""
    with wire.channel(serve().address) as channel:
        stub = SidecarStub(channel)
        contact = stub.Introduce(pb.IntroduceRequest(), timeout=30)
        for theirs, older in ((0, "the client"), (PROTOCOL + 1, "the sidecar")):
            assert to_upgrade(refusal(stub.Hello, pb.HelloRequest(protocol=theirs))) == older
    with grpc.insecure_channel(contact.address) as channel:
        for theirs, older in ((0, "the calling sidecar"), (PROTOCOL + 1, "the sidecar that was called")):
            for method in (protocol.INVENTORY, protocol.LEND, protocol.COPY, protocol.LEAD):
                call = channel.unary_unary(f"/{protocol.SERVICE}/{method.name}")
                assert (
                    to_upgrade(refusal(call, b"", metadata=[*wire.credentials(contact.key), *number(theirs)])) == older
                )


@pytest.fixture
def other_sidecar(theirs):
    """The address of a stand-in for a sidecar with that protocol."""

    def refuse(request, context):
        context.set_trailing_metadata([(wire.ERROR_KEY, "ERROR_KIND_UNAVAILABLE"), *number(theirs)])
        context.abort(grpc.StatusCode.UNAVAILABLE, "it is another sidecar than the one meant.")

    answers = {
        "ckptd.v1.Sidecar": {
            "Hello": lambda *_: pb.HelloReply(protocol=theirs).SerializeToString(),
            "Status": lambda *_: pb.StatusReply(json="{}", protocol=theirs).SerializeToString(),
        },
        protocol.SERVICE: {protocol.INVENTORY.name: refuse},
    }
    server = grpc.server(ThreadPoolExecutor(1))
    for service, methods in answers.items():
        handlers = {name: grpc.unary_unary_rpc_method_handler(answer) for name, answer in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None).wait()


@OTHERS
def test_a_client_and_the_status_command_refuse_another_sidecar(other_sidecar, theirs):
    with ckptd.Checkpointer("run", address=other_sidecar) as ckpt:
        assert to_upgrade(error_of(ckpt.get)) == ("the client" if theirs else f"the sidecar at {other_sidecar}")
    status = cli("status", env={"CKPTD_ADDRESS": other_sidecar})
    assert status.returncode
    assert to_upgrade(status.stderr) == ("this command" if theirs else f"the sidecar at {other_sidecar}")


@OTHERS
def test_a_sidecar_says_why_another_peer_refuses_it(other_sidecar, theirs):
    async def ask():
        peers = Peers(types.SimpleNamespace(node_name="a", buffer_dir="", store="", token=None, tls=None))
        contact = Contact(node="b", host="b", address=other_sidecar)
        await peers.ask(contact, protocol.INVENTORY, protocol.Question("run"), 30)

    with pytest.raises(PeerError) as caught:
        asyncio.run(ask())
    assert to_upgrade(str(caught.value)) == ("this node's sidecar" if theirs else f"the sidecar on b ({other_sidecar})")
