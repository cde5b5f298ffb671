"""Both Muons' batches and owners, against the formula for each whole matrix."""

import math
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import thinwire
from tests.optim.voting.muon_formulas import newton_schulz
from tests.support.pool import on_ranks
from tests.support.ranks import noise
from tests.support.sharded_votes import grid
from thinwire._utils.shards import box_of, local
from thinwire.optim import muon_batches
from thinwire.optim import newton_schulz as iteration
from thinwire.optim.muon_batches import orthogonalized
from thinwire.optim.plain.muon import LocalMuon

# Each with the matrices that it holds. Some leave shards empty, and some lie across experts.
SHAPES = [((7, 9), 1), ((9, 7), 1), ((2, 11), 1), ((7, 9), 1), ((6, 3, 2, 2), 1), ((3, 5, 8), 3)]
SHAPES += [((12, 5), 3), ((12, 5), 4), ((7, 9), 1)]


def formula(whole, count):
    matrices = whole.reshape(count, len(whole) // count if whole.dim() != 3 else whole.shape[1], -1)
    return torch.stack([newton_schulz(matrix) for matrix in matrices]).view(whole.shape).float()


def results_of(counts):
    def fill(batch):
        for param, part in batch.items():
            part.copy_(local(param))

    return list(orthogonalized(counts, fill))


def test_tensors_of_one_shape_share_batches_of_bounded_size(monkeypatch):
    monkeypatch.setattr(iteration, "CPU_HAS_BF16", False)
    monkeypatch.setattr(iteration, "_BATCH_VALUES_ON_CPU", 200)
    counts = {noise(*shape, seed=n): count for n, (shape, count) in enumerate([*SHAPES, ((7, 9), 1)])}
    batches = results_of(counts)
    assert sorted(map(len, batches)) == [1] * 6 + [2, 2]
    results = {param: result for batch in batches for param, result in batch.items()}
    for param, count in counts.items():
        torch.testing.assert_close(results[param], formula(param, count), atol=1e-3, rtol=0)


def check_parts(cases):
    """Each is a parameter, its whole, and how many matrices that holds."""
    batches = results_of({param: count for param, _, count in cases})
    results = {param: result for batch in batches for param, result in batch.items()}
    for param, whole, count in cases:
        wanted = formula(whole, count)[tuple(slice(*span) for span in box_of(param, "").spans)]
        assert results[param].shape == local(param).shape
        torch.testing.assert_close(results[param].flatten(), wanted.flatten(), atol=1e-3, rtol=0)


def every_placement(rank):
    iteration.CPU_HAS_BF16 = False
    line, square = grid(4, names=("shard",)), grid(2, 2, names=("shard", "tensor"))
    ways = [(line, [Shard(0)]), (line, [Shard(1)]), (line, [Replicate()]), (square["shard"], [Shard(0)])]
    ways += [(square, each) for each in ([Replicate(), Shard(0)], [Shard(0), Shard(0)], [Shard(0), Shard(1)])]
    cases = [(plain := noise(4, 6, seed=0), plain, 1)]
    for mesh, placements in ways:
        for shape, count in SHAPES:
            whole = noise(*shape, seed=len(cases))
            cases.append((distribute_tensor(whole, mesh, placements, src_data_rank=None), whole, count))
    check_parts(cases)
    with mock.patch.object(muon_batches, "_ROUND_VALUES", 1):  # half the mesh is idle in the second round
        check_parts(cases[-5:])


def layers(mesh, count=4):
    """In groups of one, which must not keep the shards from dividing the work."""
    params = []
    for shape in [(24, 8), (8, 8), (32, 8), (8, 32)] * count:
        wholes = torch.zeros(shape), noise(*shape, seed=len(params))
        weight, gradient = (
            distribute_tensor(w, mesh, [Shard(0)], src_data_rank=None) if mesh else w for w in wholes
        )
        params.append(nn.Parameter(weight))
        params[-1].grad = gradient
    return params, [{"params": [param], "orthogonalize": True} for param in params]


def arithmetic(rank):
    mesh, shares = grid(4, names=("shard",)), []
    for kind in (LocalMuon, lambda groups: thinwire.Muon(groups, group=thinwire.SoloGroup())):
        flops = []
        for optimizer in (kind(layers(mesh)[1]), kind(layers(None)[1])):
            spy = mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)
            with FlopCounterMode(display=False) as counter, spy as hops:
                optimizer.step()
            flops.append((counter.get_total_flops(), hops.call_count))
        shares.append((flops[0][0] / flops[1][0], flops[0][1]))
    return shares


def missing_gradients(rank):
    """No shard has the first one's, and one shard lacks the second's."""
    iteration.CPU_HAS_BF16 = False
    mesh = grid(4, names=("shard",))
    for kind in (LocalMuon, thinwire.Muon):
        params, groups = layers(mesh, 1)
        gradients = [param.grad for param in layers(None, 1)[0]]
        params[0].grad = None
        params[1].grad = None if rank == 2 else params[1].grad
        gradients[1][4:6] = 0
        (optimizer := kind(groups, lr=1.0)).step()
        assert not local(params[0]).any() and not optimizer.state.get(params[0])
        moves = dict(optimizer.coasting(set(params), 1)) if kind is LocalMuon else {}
        for param, gradient in zip(params[1:], gradients[1:], strict=True):
            wanted = -formula(gradient, 1) * gradient.any(1, keepdim=True)
            wanted = wanted * 0.2 * math.sqrt(max(param.shape)) if kind is LocalMuon else wanted.sign()
            wanted = wanted.chunk(4)[rank]
            torch.testing.assert_close(local(param), wanted, atol=1e-3, rtol=0)
            if kind is LocalMuon and param.grad is not None:
                torch.testing.assert_close(moves.pop(param), 0.9 * wanted, atol=1e-3, rtol=0)
        assert not moves


def test_on_four_shards():
    """One test, since its processes take longer to start than to work."""
    on_ranks(4, every_placement)
    assert on_ranks(4, arithmetic) == [[(0.25, 2)] * 2] * 4
    on_ranks(4, missing_gradients)
