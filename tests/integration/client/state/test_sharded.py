"""`Sharded`: tensors that the caller cuts up by itself."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptd
from support.processes import error_of
from support.states import assert_same

WHOLE = torch.arange(70.0).view(10, 7)


def cut(tensor, dim, parts, which=None, **options):
    """These of the parts that `torch.tensor_split` makes, or all of them, as copies."""
    chunks, pieces, at = tensor.tensor_split(parts, dim), [], 0
    for number, chunk in enumerate(chunks):
        if which is None or number in which:
            pieces.append(([at if d == dim else 0 for d in range(tensor.dim())], chunk.clone()))
        at += chunk.shape[dim]
    return ckptd.Sharded(tensor.shape, pieces, dtype=tensor.dtype, **options)


def assert_pieces(actual, expected):
    assert_same(actual.pieces, expected.pieces)


def test_pieces_are_filled_in_place_however_they_were_cut(ckpt):
    ckpt.save(1, {"rows": cut(WHOLE, 0, 12), "plain": WHOLE, "nested": [cut(WHOLE, 1, 2)]})
    assert_same(ckpt.load(), {"rows": WHOLE, "plain": WHOLE, "nested": [WHOLE]})
    state = {"rows": cut(WHOLE * 0, 1, 3), "plain": cut(WHOLE * 0, 0, 4, [2]), "nested": [torch.zeros(10, 7)]}
    before, columns = state["rows"], torch.zeros(7, 10).T
    state["nested"] = [ckptd.Sharded((10, 7), [((0, 0), columns[:, :3]), ((0, 3), columns[:, 3:])])]
    ckpt.restore(state)
    assert state["rows"] is before
    assert_pieces(before, cut(WHOLE, 1, 3))
    assert_pieces(state["plain"], cut(WHOLE, 0, 4, [2]))
    assert_same(columns, WHOLE)


class Layer:
    def __init__(self, sharded):
        self.sharded = sharded

    def state_dict(self):
        return {"weight": self.sharded}

    def load_state_dict(self, state):
        self.sharded = state["weight"]


def test_an_object_gets_its_pieces_through_load_state_dict(ckpt):
    ckpt.save(1, {"layer": Layer(cut(WHOLE, 0, 2))})
    ckpt.restore({"layer": (layer := Layer(cut(WHOLE * 0, 1, 3, [1])))})
    assert_pieces(layer.sharded, cut(WHOLE, 1, 3, [1]))


def test_views_of_parameters_are_saved_as_they_were_with_overlap(connect):
    ckpt, weight = connect(overlap=True), torch.nn.Parameter(torch.ones(512, 512))
    optimizer = torch.optim.SGD([weight], lr=1)
    weight.grad = torch.ones_like(weight)
    for step in (0, 1, 2):
        whole, halves = [((0, 0), weight)], [((0, 0), weight[:256]), ((256, 0), weight[256:])]
        state = {"whole": ckptd.Sharded(weight.shape, whole), "halves": ckptd.Sharded(weight.shape, halves)}
        ckpt.save(step, state | {"optimizer": optimizer})
        optimizer.step()
    for step in (0, 1, 2):
        assert_same(ckpt.load(step, keys=["whole", "halves"]), dict.fromkeys(state, torch.full((512, 512), 1.0 - step)))


@pytest.mark.parametrize(
    ("arguments", "error", "complaint"),
    [
        (((4,), [((3,), torch.ones(2))]), ValueError, r"shape \[2\] at offset \[3\] does not lie within \[4\]"),
        (((4, 4), [((0,), torch.ones(2, 4))]), ValueError, "same number of dimensions"),
        (((4,), [((-1,), torch.ones(1))]), ValueError, "negative"),
        (((4,), [(0, torch.ones(4))]), TypeError, "an offset must be a list of one whole number for each dimension"),
        ((4, []), TypeError, "global_shape must be"),
        (((4,), [(torch.ones(4), (0,))]), TypeError, "pairs of an offset and a plain tensor"),
        (((4,), ((0,), torch.ones(4))), TypeError, "pairs of an offset and a plain tensor"),
        (((4,), []), ValueError, "Pass dtype="),
        (((2,), [((0,), torch.ones(1)), ((1,), torch.ones(1).half())]), ValueError, "float16 and torch.float32"),
    ],
)
def test_bad_pieces_are_refused_at_once(arguments, error, complaint):
    with pytest.raises(error, match=complaint):
        ckptd.Sharded(*arguments)


def test_a_gap_or_another_shape_is_named(connect):
    ckpt = connect()
    with pytest.raises(ckptd.StateMismatch, match=r"leave a gap or overlap in w \[10, 7\]"):
        ckpt.save(1, {"w": cut(WHOLE, 0, 2, [0])}).wait()
    ckpt.save(2, {"w": cut(WHOLE, 0, 2)})
    for other in (WHOLE.T, WHOLE.double()):
        with pytest.raises(ckptd.StateMismatch, match=r"w is a sharded float.* but a float32 \[10, 7\] tensor"):
            ckpt.restore({"w": cut(other, 0, 2)})


def save_on_four(address, run):
    rank, large = dist.get_rank(), torch.arange(2.0**20).view(1024, -1)
    state = {
        # Two ranks hold each half.
        "halves": cut(WHOLE, 1, 2, [rank % 2], replica=rank >= 2),
        "interleaved": cut(WHOLE, 0, 6, [rank, rank + 3] if rank < 3 else []),
        "everywhere": ckptd.Replicated(cut(large, 0, 1)),
        "dtensor": distribute_tensor(WHOLE, init_device_mesh("cpu", (4,)), [Shard(0)]),
        "own": WHOLE + rank,
    }
    with ckptd.Checkpointer(run, address=address) as ckpt:
        assert ckpt.save(1, state).wait().nbytes < 1.1 * large.nbytes
        assert_same(ckpt.load(keys=["everywhere"]), {"everywhere": large})
        twice = error_of(lambda: ckpt.save(2, {"w": cut(WHOLE, 1, 2, [rank % 2])}).wait())
        ckpt.save(3, state)
        return twice, error_of(lambda: ckpt.restore({"own": cut(WHOLE * 0, 0, 4, [rank])}))


def restore_on_three(address, run):
    rank = dist.get_rank()
    state = {key: cut(WHOLE * 0, 0, 3, [rank], replica=True) for key in ("halves", "dtensor")}
    state["interleaved"] = distribute_tensor(WHOLE * 0, init_device_mesh("cpu", (3,)), [Shard(1)])
    ckptd.Checkpointer(run, address=address).restore(state)
    assert_same(state.pop("interleaved").full_tensor(), WHOLE)
    for sharded in state.values():
        assert_pieces(sharded, cut(WHOLE, 0, 3, [rank]))


def test_ranks_reshard_and_mix_it_with_dtensors(shared_sidecar, launch, run):
    for twice, per_rank in launch(save_on_four, shared_sidecar.address, run, ranks=4).results():
        assert "leave a gap or overlap in w" in twice
        assert "own was saved per rank, and differs" in per_rank
    assert launch(restore_on_three, shared_sidecar.address, run, ranks=3).results() == [None] * 3
