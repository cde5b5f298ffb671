"""Each method gives the losses of plain training in one process, and has its effect."""

import pytest
import torch

import thinwire
from tests.auto.runs import (
    Block,
    Net,
    accelerate,
    fingerprint,
    held,
    mean_over_ranks,
    mode,
    train,
    train_plainly,
)
from tests.support.pool import on_ranks
from thinwire.errors import ThinwireWarning


def with_strategy(rank, methods):
    model = Net(seed=rank)  # all must start from the first one's weights
    _, result, strategy = accelerate(model, load_strategy=methods)
    whole_after_forward = []
    model.blocks[2].register_forward_hook(lambda *_: whole_after_forward.append(held(model.blocks[0])))
    return train(result), held(model), whole_after_forward[-1], [name for name, _ in strategy]


WHOLE, BLOCK, MLP = held(Net()), held(Block(16)), 3 * (held(Block(16)) - 2 * 16)


@pytest.mark.parametrize(
    ("methods", "stored", "first_block"),
    [
        (["parallel_mode"], WHOLE, BLOCK),
        ([], WHOLE, BLOCK),
        (["zero1"], WHOLE / 4, BLOCK),
        (["zero2"], WHOLE / 4, BLOCK),
        (["fsdp"], WHOLE / 4, BLOCK / 4),
        ([("fsdp2", {"atorch_wrap_cls": (Block,)}), "checkpoint", "module_replace"], WHOLE / 4, None),
        ([mode(zero=2, data=2), "fsdp"], WHOLE / 2, BLOCK / 2),
        ([mode(data=2, zero=2), "zero2"], WHOLE / 2, BLOCK),
        (["tensor_parallel"], WHOLE - 3 * MLP / 4, None),
        ([mode(tensor=2, data=2)], WHOLE - MLP / 2, None),
        ([mode(tensor=2, zero=2), "fsdp"], (WHOLE - MLP / 2) / 2, None),
        ([mode(zero=2, tensor=2), "zero1", "checkpoint"], (WHOLE - MLP / 2) / 2, None),
    ],
)
def test_parallel_methods_train_as_one_process_does(methods, stored, first_block):
    losses, held_by_rank, gathered, _ = zip(*on_ranks(4, with_strategy, methods), strict=True)
    assert mean_over_ranks(losses) == pytest.approx(train_plainly(), rel=1e-5)
    assert sum(held_by_rank) / 4 == pytest.approx(stored)
    assert first_block is None or gathered[0] == first_block


def saved_bytes(result):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
        result.model(next(iter(result.dataloader)))
    return sum(sizes)


@pytest.mark.parametrize("config", [None, (Block,), "Block"])
def test_checkpoint_keeps_less(config):
    _, result, _ = accelerate(load_strategy=[("checkpoint", config)])
    assert saved_bytes(result) < saved_bytes(accelerate(load_strategy=[])[1]) / 5
    assert train(result) == train_plainly()


def in_16_bits(rank, methods, clip=None):
    model, dtypes = Net(), set()
    _, result, _ = accelerate(model, load_strategy=methods)
    if scaler := result.args["grad_scaler"]:
        scaler._init_scale = 256.0  # so that no step overflows
    model.blocks[0].mlp[0].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    losses = train(result, lambda: clip and thinwire.clip_grad_norm_(model.parameters(), clip))
    return losses, dtypes, model.first.weight.dtype, result.args["grad_scaler"] is not None


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("others", [None, [], ["fsdp"]])
def test_amp_computes_in_16_bits_and_hides_its_scaling_from_clipping(dtype, tolerance, others):
    methods = [("amp_native", {"dtype": dtype}), *(others or [])]
    results = [in_16_bits(0, methods, 0.5)] if others is None else on_ranks(2, in_16_bits, methods, 0.5)
    losses, expected = mean_over_ranks([one[0] for one in results]), train_plainly(clip=0.5)
    assert losses == pytest.approx(expected, rel=tolerance)
    assert results[0][1:] == ({dtype}, torch.float32, dtype == torch.float16)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_casts_the_weights_and_the_inputs(name, dtype):
    settings = {"optim_args": {"lr": 1e-3}, "load_strategy": [("half", name)]}
    _, result, _ = accelerate(None, thinwire.AdamFP16, **settings)
    plain = accelerate(None, torch.optim.Adam, optim_args={"lr": 1e-3}, load_strategy=[])[1]
    if scaler := result.args["grad_scaler"]:
        scaler._init_scale = 256.0  # so that no first step overflows
    assert train(result) == pytest.approx(train(plain), rel=3e-2)
    assert {param.dtype for param in result.model.parameters()} == {dtype}


def test_half_warns_of_an_optimizer_that_loses_small_steps():
    with pytest.warns(ThinwireWarning, match="SGD steps in 16 bits"):
        accelerate(load_strategy=[("half", "bf16")])


def test_an_overflow_skips_the_step():
    _, result, _ = accelerate(load_strategy=[("amp_native", "fp16")])
    before, batch = fingerprint(result.model), next(iter(result.dataloader))
    (1e6 * result.loss_func(batch, result.model(batch))).backward()
    result.optim.step()
    assert fingerprint(result.model) == before and result.args["grad_scaler"].get_scale() == 2**15


def test_native_dynamo_compiles():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    _, result, _ = accelerate(load_strategy=[("native_dynamo", {"backend": backend})])
    assert train(result) == pytest.approx(train_plainly(), rel=1e-5) and graphs
    assert result.model.state_dict().keys() == Net().state_dict().keys()


def test_fp8_through_emulation():
    config = {"emulate": True, "include": ["mlp"], "exclude": ["blocks.2"]}
    _, result, _ = accelerate(load_strategy=[("fp8", config)])
    converted = [name for name, module in result.model.named_modules() if "Float8" in type(module).__name__]
    assert converted == [f"blocks.{block}.mlp.{layer}" for block in (0, 1) for layer in (0, 2)]
    losses = train(result)
    assert losses == pytest.approx(train_plainly(), rel=5e-2) and losses != train_plainly()


def test_what_the_hardware_cannot_run_is_dropped_with_its_reason():
    with pytest.warns(ThinwireWarning, match="is not applied") as warnings:
        _, result, strategy = accelerate(load_strategy=["fp8", "fsdp", "checkpoint"])
    assert [name for name, _ in strategy] == ["checkpoint"] and len(warnings) == 2
    assert "sm 8.9" in strategy.dropped["fp8"] and "one rank" in strategy.dropped["fsdp"]
    assert train(result) == train_plainly()


def voting(rank, methods):
    model = Net()
    _, result, strategy = accelerate(model, torch.optim.AdamW, load_strategy=methods)
    start = [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]
    batch = next(iter(result.dataloader))
    result.loss_func(batch, result.model(batch)).backward()
    gradient = getattr(model.last.weight.grad, "_local_tensor", model.last.weight.grad).tolist()
    result.optim.step()
    moves = [
        (getattr(p, "_local_tensor", p) - s).abs() for p, s in zip(model.parameters(), start, strict=True)
    ]
    sizes = torch.cat([move.flatten() for move in moves]).aminmax()
    return gradient, fingerprint(model), [size.item() for size in sizes], strategy.reasons["vote"]


@pytest.mark.parametrize(
    ("methods", "twin", "rate"),
    [
        (["vote"], 1, 2.5e-4),
        ([("vote", {"optimizer": "muon", "lr": 3e-3})], 1, 3e-3),
        ([mode(zero=2, data=2), "fsdp", "vote"], 2, 2.5e-4),
    ],
)
def test_replicas_that_vote_keep_their_gradients_and_stay_identical(methods, twin, rate):
    gradients, weights, sizes, reasons = zip(*on_ranks(4, voting, methods), strict=True)
    assert gradients[0] != gradients[twin] and weights[0] == weights[twin]
    assert sizes[0] == pytest.approx([rate, rate], rel=0.1)
    assert "takes the place of AdamW" in reasons[0]


def averaging_every_step(rank, methods):
    return train(accelerate(optim_args={"lr": 0.05}, load_strategy=methods)[1])


@pytest.mark.parametrize(
    "methods",
    [
        [("local_sgd", {"sync_interval": 1})],
        [mode(zero=2, data=2), ("fsdp", {"use_local_sgd": True, "local_sgd_sync_interval": 1})],
    ],
)
def test_local_sgd_at_every_step_is_plain_sgd(methods):
    expected = train(accelerate(optim_args={"lr": 0.05}, load_strategy=[])[1])
    assert mean_over_ranks(on_ranks(4, averaging_every_step, methods)) == pytest.approx(expected, rel=1e-5)
