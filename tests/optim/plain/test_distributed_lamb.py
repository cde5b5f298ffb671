"""DistributedLamb and AdamFP16 on shards, against one process in float64."""

import copy
import functools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.func import functional_call

import thinwire
from tests.optim.plain.adam_formulas import Formula
from tests.support import toy
from tests.support.pool import on_ranks
from tests.support.ranks import clones, make_params, noise, same_bits
from thinwire.errors import MismatchError, ThinwireWarning
from thinwire.optim import AdamFP16, DistributedLamb

layouts = pytest.mark.parametrize(("tp", "zero"), [(1, 4), (4, 1), (2, 2)])
SETTINGS = {"lr": 1e-2, "weight_decay": 0.1}


@functools.cache
def mesh_of(tp, zero):
    return init_device_mesh("cpu", (zero, tp), mesh_dim_names=("shard", "tensor"))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def collectives(mesh):
    return [group._get_sequence_number_for_group() for group in (*mesh.get_all_groups(), dist.group.WORLD)]


def counted_step(optimizer, mesh):
    before = collectives(mesh)
    optimizer.step()
    return [now - then for now, then in zip(collectives(mesh), before, strict=True)]


def check(results, tp, zero):
    errors, counts = zip(*results, strict=True)
    print(f"largest error: {max(errors):.2e}")
    assert max(errors) < 2e-6
    # The third count is of the default group, which a mesh reuses for an axis that spans all ranks.
    assert all(count[:2] == [zero > 1, tp > 1] and count[2] <= (4 in (tp, zero)) for count in counts)


def make_model():
    """Odd sizes, a bias that tensor parallelism replicates, a tensor of zeros, and shards that are empty."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 1))
    nn.init.zeros_(model[0].bias)
    return model


def loss_of(forward, step, data_rank, dtype=torch.float32):
    inputs = noise(8, 7, seed=(step, data_rank)).to(dtype)
    return (forward(inputs) - inputs[:, :1]).square().mean()


def gradients(model, formula, step, data_ranks):
    weights = [weight.clone().requires_grad_() for weight in formula.weights]
    forward = functools.partial(functional_call, model, dict(zip(model.state_dict(), weights, strict=True)))
    loss = sum(loss_of(forward, step, rank, torch.float64) for rank in data_ranks) / len(data_ranks)
    return torch.autograd.grad(loss, weights)


def train_dtensors(rank, tp, zero):
    mesh, model, serial = mesh_of(tp, zero), make_model(), make_model()
    if tp > 1:
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["shard"])  # the last layer is now on another mesh than the first two
    formula, optimizer = (
        Formula(serial.parameters(), **SETTINGS),
        DistributedLamb(model.parameters(), **SETTINGS),
    )
    for step in range(20):
        optimizer.zero_grad()
        loss_of(model, step, rank // tp).backward()
        counts = counted_step(optimizer, mesh)
        formula.lamb(gradients(serial, formula, step, range(zero)))
        if step == 9:
            saved, optimizer = optimizer.state_dict(), DistributedLamb(model.parameters())
            optimizer.load_state_dict(saved)
    for param, state in optimizer.state.items():
        assert state["exp_avg"].placements == state["exp_avg_sq"].placements == param.placements
    assert optimizer.steps == 20 and optimizer.stats.members == 4 and optimizer.stats.bytes_sent > 0
    return formula.error(optimizer, whole=whole), counts


@layouts
def test_dtensors_match_one_process(tp, zero):
    check(on_ranks(4, train_dtensors, tp, zero), tp, zero)


def train_plain_shards(rank, tp, zero):
    """ColossalAI's layout: each tensor-parallel part is flattened, padded and dealt to the data ranks."""
    mesh, serial, split_dims = mesh_of(tp, zero), make_model(), {0: 0, 1: 0, 2: 1}

    def tp_part(index, tensor):
        return tensor.chunk(tp, split_dims[index])[rank % tp] if index in split_dims else tensor

    def zero_shard(tensor, filler=0.0):
        flat = nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % zero), value=filler)
        return flat.chunk(zero)[rank // tp].clone() if zero > 1 else tensor

    working = [tp_part(index, param.detach()).clone() for index, param in enumerate(serial.parameters())]
    working[0].dist_layout = working[1].shard_fn = working[1].gather_fn = object()
    shards = [zero_shard(param) for param in working]
    formula, optimizer = Formula(serial.parameters(), **SETTINGS), DistributedLamb(shards, **SETTINGS)
    optimizer.setup_distributed(
        mesh.get_group("tensor"),
        mesh.get_group("shard"),
        {id(shard): param for shard, param in zip(shards, working, strict=True)},
        {id(param): -param.numel() % zero for param in working},
        zero > 1,
        tp_split=[working[2]],
    )
    for step in range(20):
        for index, grad in enumerate(gradients(serial, formula, step, [rank // tp])):
            mean = tp_part(index, grad).float().contiguous() / zero
            dist.all_reduce(mean, group=mesh.get_group("shard"))
            shards[index].grad = zero_shard(mean, filler=9.0)  # padding must not count
        counts = counted_step(optimizer, mesh)
        formula.lamb(gradients(serial, formula, step, range(zero)))
    return formula.error(optimizer, lambda index, tensor: zero_shard(tp_part(index, tensor))), counts


@layouts
def test_plain_shards_match_one_process(tp, zero):
    check(on_ranks(4, train_plain_shards, tp, zero), tp, zero)


def train_mixed_placements(rank, kind, dtype):
    mesh = mesh_of(2, 2)
    places = [
        (mesh, [Shard(0), Shard(1)]),
        (mesh, [Replicate(), Shard(0)]),
        (mesh, [Replicate(), Replicate()]),
        (mesh["shard"], [Shard(0)]),
        (mesh["tensor"], [Shard(1)]),
        None,
    ]

    def place(tensors):
        pairs = zip(tensors, places, strict=True)
        return [
            distribute_tensor(t.detach().clone(), *at, src_data_rank=None) if at else t for t, at in pairs
        ]

    wholes = make_params((5, 7), (3,), (4,), (1, 6), (2, 3), (2,), dtype=dtype)
    params = list(map(nn.Parameter, place(wholes)))
    formula = Formula(wholes, **SETTINGS)
    optimizer = kind(params, eps=1e-6, **SETTINGS, **({"clip_norm": 1.0} if kind is AdamFP16 else {}))
    for step in range(4):
        grads = [noise(*tensor.shape, seed=(step, index)).to(dtype) for index, tensor in enumerate(wholes)]
        for param, grad in zip(params, place(grads), strict=True):
            param.grad = grad
        if step == 0:
            params[2].grad = DTensor.from_local(grads[2] / 2, mesh, [Replicate(), Partial()])
        counts = counted_step(optimizer, mesh)
        if kind is AdamFP16:
            norm = math.sqrt(sum(grad.double().square().sum() for grad in grads))
            assert optimizer.grad_norm == pytest.approx(norm)  # copies count once
            formula.adam([grad.double() / norm for grad in grads])
        else:
            formula.lamb(grads)
    return formula.error(optimizer, whole=whole), counts


@pytest.mark.parametrize("kind", [DistributedLamb, AdamFP16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_several_meshes_and_placements_in_one_optimizer(kind, dtype):
    check(on_ranks(4, train_mixed_placements, kind, dtype), 2, 2)


def step_replicas(rank):
    mesh = mesh_of(2, 2)
    param = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate(), Shard(0)]))
    param.grad = torch.ones_like(param)
    optimizer = DistributedLamb([param])
    optimizer.step()
    return counted_step(optimizer, mesh)


def test_nothing_passes_between_replicas():
    assert on_ranks(4, step_replicas) == [[0, 1, 0]] * 4


def step_with_one_odd_rank(rank):
    mesh = mesh_of(2, 2)
    param = nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0), Shard(1)]))
    param.grad = torch.ones_like(param)
    with pytest.raises(MismatchError, match="weight_decay of group 0, from 0 to 0.5"):
        DistributedLamb([param], weight_decay=0.5 * (rank == 3)).step()
    with pytest.raises(MismatchError, match="parameter groups"):
        DistributedLamb([{"params": [param]}, *[{"params": []}] * (rank == 3)]).step()
    optimizer = DistributedLamb([param])
    param.grad.to_local()[0, 0] = math.nan if rank == 3 else 1.0
    optimizer.step()
    assert param.to_local().eq(1).all() and not optimizer.state and optimizer.stats.skipped_steps == 1


def test_one_ranks_fault_reaches_the_far_corner_of_the_mesh():
    on_ranks(4, step_with_one_odd_rank)


def tune_biases_in_fp16(rank, tp, zero):
    mesh, model = mesh_of(tp, zero), make_model().half()
    for name, param in model.named_parameters():
        param.requires_grad_("bias" in name)
    formula = Formula(model.parameters(), 1e-2, eps=1e-16)
    if tp > 1:
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["shard"])
    params = list(model.parameters())
    optimizer = AdamFP16(params, 1e-2, clip_norm=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    def held():
        state = [value for entry in optimizer.state.values() for value in entry.values()]
        return clones(tensor.to_local() for tensor in (*params, *state) if torch.is_tensor(tensor))

    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step, rank // tp, torch.float16).float()).backward()
        grads = [None if p.grad is None else whole(p.grad).double() / scaler.get_scale() for p in params]
        before, overflows = held(), step in (0, 3)
        if overflows and rank == 3:
            params[1].grad.to_local()[0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        assert same_bits(before, held()) == overflows
        if not overflows:
            norm = math.sqrt(sum(grad.square().sum() for grad in grads if grad is not None))
            formula.adam([None if grad is None else grad * min(1, 0.01 / norm) for grad in grads])
    before = held()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert same_bits(before, held()) and formula.error(optimizer, whole=whole) < 2e-6
    return optimizer.steps, optimizer.stats.skipped_steps, scaler.get_scale()


@pytest.mark.parametrize(("tp", "zero"), [(1, 4), (2, 2)])
def test_shards_share_the_overflow_the_scale_and_the_clipping(tp, zero):
    assert on_ranks(4, tune_biases_in_fp16, tp, zero) == [(4, 2, 256.0)] * 4


def train_toy_from_checkpoint(rank, shape, kind, dtype, root, steps):
    """The toy has scalars, ties, and unused and frozen parameters. A `shape` of None leaves it unsharded."""
    model = toy.Toy().to(dtype)
    if shape is not None:
        names = ("replica", "shard")[-len(shape) :]
        thinwire.shard(model, init_device_mesh("cpu", shape, mesh_dim_names=names))
    optimizer = kind(model.parameters(), eps=1e-6, **SETTINGS)
    if steps.start:
        with warnings.catch_warnings(action="ignore", category=ThinwireWarning):  # of the other mesh
            thinwire.load(root, model, optimizer)
    seen = []
    for step in steps:
        optimizer.zero_grad()
        model(*toy.batch(step, rank)).backward()
        seen.append([None if p.grad is None else whole(p.grad).double().numpy() for p in model.parameters()])
        optimizer.step()
    thinwire.save(root, model, optimizer)
    return seen


@pytest.mark.parametrize(("kind", "dtype"), [(DistributedLamb, torch.float32), (AdamFP16, torch.bfloat16)])
def test_state_follows_a_model_with_scalars_from_mesh_to_mesh(kind, dtype, tmp_path):
    model = toy.Toy().to(dtype)
    formula = Formula(model.parameters(), **SETTINGS)
    for stage, shape in enumerate([None, (4,), (2, 2), (2,), None]):
        arguments = (shape, kind, dtype, tmp_path, range(2 * stage, 2 * stage + 2))
        if shape is None:
            seen = train_toy_from_checkpoint(0, *arguments)
        else:
            seen = on_ranks(math.prod(shape), train_toy_from_checkpoint, *arguments)[0]
        for arrays in seen:
            grads = [None if array is None else torch.tensor(array) for array in arrays]
            (formula.adam if kind is AdamFP16 else formula.lamb)(grads)
    optimizer = kind(model.parameters())
    thinwire.load(tmp_path, model, optimizer)
    assert optimizer.state[model.blocks[0].gain]["step"] == optimizer.steps == 10
    assert formula.error(optimizer) < 2e-6
