"""Strategies as lists, tables and files, and the arguments of `auto_accelerate`."""

import json
import pickle
import re

import pytest
import torch
from torch.utils.data import IterableDataset

from tests.auto.runs import BATCH, Block, Net, accelerate, dataset, fingerprint, train
from tests.support import ROOT
from tests.support.pool import on_ranks
from thinwire import Strategy
from thinwire.errors import ThinwireWarning

RELEASED = ROOT / "tests/released" / "strategy-v1.json"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_strategy": ["fspd"]}, "Did you mean 'fsdp'"),
        ({"load_strategy": [("fsdp", {"atorch_wrap_class": "Block"})]}, "Did you mean 'atorch_wrap_cls'"),
        ({"load_strategy": [("half", "bf61")]}, "Did you mean 'bf16'"),
        ({"load_strategy": [("parallel_mode", ([("dta", 1)], None))]}, "Did you mean 'data'"),
        ({"load_strategy": [("parallel_mode", ([("data", 2)], None))]}, "multiply to 2, not to 1"),
        ({"load_strategy": ["zero1", "fsdp"]}, "zero1 and fsdp cannot be mixed"),
        ({"load_strategy": ["half", "amp_native"]}, "cannot be mixed"),
        ({"load_strategy": ["vote", "local_sgd"]}, "cannot be mixed"),
        ({"load_strategy": [("local_sgd", {"sync_interval": 0})]}, "sync_interval must be"),
        ({"load_strategy": [("checkpoint", "Blok")]}, "'Blok' is not a module"),
        ({"load_strategy": pickle.dumps(["fsdp"])}, "pickles are never opened"),
        ({"load_strategy": "nowhere.json"}, "nowhere.json"),
        ({"included": ["amp"]}, "not a method"),
        ({"included": ["fsdp"], "excluded": ["fsdp2"]}, "both included and excluded"),
        ({"excluded": ["parallel_mode"]}, "cannot be excluded"),
        ({"dataloader_args": {"shufle": True}}, "Did you mean 'shuffle'"),
        ({"dataloader_args": {"batch_size": None}}, "keep your own loader"),
        ({"lr_scheduler_args": {"gamma": 0.5}}, "needs lr_scheduler_cls"),
        ({"time_limt": 5}, "Did you mean 'time_limit'"),
        ({"memory_limit": "8GB"}, "memory_limit must be a positive number"),
        ({"model_input_format": "unpack_dic"}, "Did you mean 'unpack_dict'"),
    ],
)
def test_mistakes_are_named_and_change_nothing(options, message):
    model = Net()
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        accelerate(model, **options)
    assert fingerprint(model) == fingerprint(Net()) and "forward" not in vars(model)


def test_options_without_effect_warn():
    with pytest.warns(ThinwireWarning, match="no effect on load_strategy"):
        accelerate(load_strategy=[], excluded=["fsdp"])
    with pytest.warns(ThinwireWarning, match="without use_local_sgd"):
        Strategy([("fsdp", {"local_sgd_sync_interval": 5})])
    with pytest.warns(ThinwireWarning, match="optim_args has no effect without optim_func"):
        accelerate(None, None, optim_args={"lr": 1.0}, load_strategy=[])
    with pytest.warns(ThinwireWarning, match="dataloader_args has its own"):
        accelerate(batch_size=2 * BATCH, load_strategy=[])


def test_a_dict_of_methods_keeps_its_configs():
    assert list(Strategy({"amp_native": "fp16"})) == [("amp_native", {"dtype": "fp16"})]


def test_a_second_call_tells_of_what_the_first_has_left():
    model = accelerate(load_strategy=["amp_native"])[1].model
    with pytest.warns(ThinwireWarning, match="keeps amp_native from an earlier"):
        accelerate(model, load_strategy=[])


def test_the_table_gives_each_reason_and_keeps_text_as_text():
    strategy = Strategy([("checkpoint", (Block,)), ("amp_native", {"dtype": torch.float16})])
    strategy.reasons["checkpoint"], strategy.dropped["fp8"] = "saves \x1b[2Jmemory", "no GPU"
    assert str(strategy).splitlines() == [
        "method      settings          reason",
        r"checkpoint  wrap_class=Block  saves \x1b[2Jmemory",
        "amp_native  dtype=fp16",
        "fp8         (dropped)         no GPU",
    ]


def saving(rank, path):
    methods = [("parallel_mode", ([("zero", 2), ("data", 2)], None)), "fsdp", ("checkpoint", (Block,))]
    return accelerate(load_strategy=methods, save_strategy_to_file=path)[2].to_json()


def loading(rank, path):
    _, result, strategy = accelerate(load_strategy=path if rank == 0 else "not on this host")
    train(result)
    return list(strategy)


def test_a_saved_strategy_loads_at_other_world_sizes(tmp_path):
    path = tmp_path / "new folder" / "strategy.json"
    assert json.loads(on_ranks(4, saving, path)[0]) == json.loads(path.read_text())
    checkpoint = ("checkpoint", {"wrap_class": ["Block"]})
    assert on_ranks(2, loading, path)[1] == [
        ("parallel_mode", {"dims": [["zero", 2]]}),
        checkpoint,
        ("fsdp", {}),
    ]
    with pytest.warns(ThinwireWarning, match="one rank"):
        assert loading(0, path) == [checkpoint]


def test_the_released_format_opens_whole():
    strategy = Strategy.load(RELEASED)
    assert json.loads(strategy.to_json()) == json.loads(RELEASED.read_text())
    assert strategy["parallel_mode"] == {"dims": [["zero", 2], ["data", 2]]} and strategy.world_size == 4
    assert strategy["local_sgd"]["outer_optim_class"] == "SGD" and "sm 8.9" in strategy.dropped["fp8"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_opens(tmp_path, encoding):
    (tmp_path / "s.json").write_bytes(RELEASED.read_text().replace("\n", "\r\n").encode(encoding))
    assert Strategy.load(tmp_path / "s.json") == Strategy.load(RELEASED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a usable strategy file"),
        (b"[" * 100_000, "not a usable strategy file"),
        (b" " * 2**21, "over 1,048,576 bytes"),
        (pickle.dumps([]), "a pickle"),
        (b'{"model_type": "gpt2"}', "it lacks"),
        (b'{"format": "thinwire strategy", "version": 2}', "version 2"),
        (b'{"format": "thinwire strategy", "version": 1, "methods": [3]}', 'needs a "name"'),
    ],
    ids=range(7),
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "s.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Strategy.load(tmp_path / "s.json")


def test_a_strategy_that_cannot_be_saved_leaves_the_model_and_the_file(tmp_path):
    (path := tmp_path / "s.json").write_text("earlier")
    model, methods = Net(), ["amp_native", ("native_dynamo", {"backend": lambda graph, _: graph})]
    with pytest.raises(ValueError, match="holds no code"):
        accelerate(model, load_strategy=methods, save_strategy_to_file=path)
    assert path.read_text() == "earlier" and "forward" not in vars(model)


def test_groups_scheduler_and_a_loss_with_extras():
    _, result, _ = accelerate(
        optim_param_func=lambda model: [{"params": model.first.parameters(), "lr": 1.0}],
        lr_scheduler_cls=torch.optim.lr_scheduler.StepLR,
        lr_scheduler_args={"step_size": 1, "gamma": 0.5},
        loss_func=lambda batch, output: (output.float().mean() / 100, "more"),
        load_strategy=[("amp_native", "fp16")],
    )
    batch = next(iter(result.dataloader))
    loss, more = result.loss_func(batch, result.model(batch))
    loss.backward()
    result.optim.step()
    result.lr_scheduler.step()
    assert more == "more" and [group["lr"] for group in result.optim.param_groups] == [0.5]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(21))


def reading(rank, source, methods):
    options = {"batch_size": BATCH, "shuffle": not isinstance(source, Stream)}
    loader = accelerate(dataset=source, dataloader_args=options, load_strategy=methods)[1].dataloader
    epochs = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([batch.tolist() for batch in loader])
    return epochs


def test_the_loader_splits_a_global_batch_but_not_within_a_tensor_group():
    ranks = on_ranks(4, reading, list(range(16)), [("parallel_mode", ([("tensor", 2), ("data", 2)], None))])
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3] and ranks[0][0] != ranks[0][1]
    assert sorted(torch.tensor([ranks[0][0], ranks[2][0]]).flatten().tolist()) == list(range(16))
    assert len(ranks[0][0][0]) == BATCH / 2


def test_a_stream_gives_every_rank_as_many_batches():
    first, second = (epochs[0] for epochs in on_ranks(2, reading, Stream(), []))
    assert first == [[0, 2, 4, 6], [8, 10, 12, 14], [16, 18]]
    assert second == [[1, 3, 5, 7], [9, 11, 13, 15], [17, 19]]


def uneven(rank):
    with pytest.raises(ValueError, match="3 does not divide among 2"):
        accelerate(dataset=dataset(), dataloader_args={"batch_size": 3}, load_strategy=[])
    return True


def test_a_batch_that_does_not_divide_is_refused():
    assert all(on_ranks(2, uneven))
