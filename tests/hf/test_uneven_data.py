"""Data that workers cannot share evenly, against the stock Trainer. `on_...` runs on both of the pair."""

import warnings

import datasets
import pytest
import torch

from tests.hf import tiny
from tests.hf.trainers import bits_of, build, every_kind
from thinwire.errors import InputError


def read(files):
    for row in (row for file in files for row in file):
        yield {"input_ids": torch.arange(6) * row % 61, "labels": torch.arange(6) * row % 61}


def stream(*files):
    return datasets.IterableDataset.from_generator(read, gen_kwargs={"files": [list(f) for f in files]})


STREAMS = {
    "uneven files": lambda rank: stream(range(3), range(3, 13)),
    "an empty file": lambda rank: stream(range(7), []),
    "fewer rows than workers": lambda rank: stream([5], []),
    "a shorter one on the second host": lambda rank: stream(range(11 - 6 * rank)),
    "a longer one on the second host": lambda rank: stream(range(5 + 6 * rank)),
    "none on the second host": lambda rank: stream(range(7 - 7 * rank)),
}


def on_streaming(rank, name, folder):
    warnings.filterwarnings("ignore", "every worker has the same gradients")  # from one row
    data, outputs = STREAMS[name](rank), []
    for votes in (False, True):
        trainer = build("plain", folder, votes=votes, model=tiny.model("llama"), per_device_eval_batch_size=2)
        outputs.append(trainer.predict(data))
    theirs, ours = outputs
    assert ours.label_ids.tolist() == theirs.label_ids.tolist()
    assert ours.predictions == pytest.approx(theirs.predictions, abs=1e-5)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"])
    for strategy in ("no", "epoch"):
        options = {"eval_strategy": strategy, "gradient_accumulation_steps": 2, "max_steps": 4}
        trainer = build("plain", folder, data=data, extra={"eval_dataset": data}, **options)
        assert trainer.train().global_step == 4
    return bits_of(trainer.model.parameters())


@pytest.mark.parametrize("name", STREAMS)
def test_uneven_streams_train_and_are_predicted_as_by_the_stock_trainer(pair, name, tmp_path):
    first, second = pair(on_streaming, name, tmp_path)
    assert first == second


def unevenly_labelled(kind):
    """Every other row has few labelled tokens, and some have none."""
    if kind == "dpo":
        pairs = [(f"{n}?", "yes" * (1 + n % 2 * 9), "no" * (1 + n % 3 * 7)) for n in range(12)]
        return datasets.Dataset.from_list([{"prompt": p, "chosen": c, "rejected": r} for p, c, r in pairs])
    tokens = [[(row * column) % 61 for column in range(16)] for row in range(1, 13)]
    kept = [16, 0, 16, 3, 16, 2, 9, 0, 16, 0, 12, 0]
    labels = [row[:count] + [-100] * (16 - count) for row, count in zip(tokens, kept, strict=True)]
    return datasets.Dataset.from_dict({"input_ids": tokens, "labels": labels})


def on_logging(rank, kind, folder, votes):
    options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "learning_rate": 0.0}
    options |= {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential", "max_steps": 3}
    options |= {"eval_strategy": "steps", "eval_steps": 2}  # so counts are merged before the log, too
    if kind == "sft":
        options["dataset_kwargs"] = {"skip_prepare_dataset": True}
    data = unevenly_labelled(kind)
    extra = {"eval_dataset": data}
    trainer = build(kind, folder, votes=votes, model=tiny.model("llama"), data=data, extra=extra, **options)
    if kind == "dpo":
        trainer.ref_model.load_state_dict(tiny.model(seed=3).state_dict())
    trainer.train()
    return trainer.state.log_history


@every_kind
def test_logged_means_weigh_workers_by_their_labelled_tokens(pair, kind, tmp_path):
    ours, theirs = (pair(on_logging, kind, tmp_path, votes)[0] for votes in (True, False))
    for our_log, their_log in zip(ours, theirs, strict=True):
        for name, value in their_log.items():
            if not any(word in name for word in ("grad_norm", "time", "per_second")):
                assert our_log[name] == pytest.approx(value, rel=1e-5, abs=1e-6), name


@pytest.mark.parametrize("optim_args", ["", "optimizer=muon", "optimizer=local_sgd,sync_interval=2"])
def test_a_model_with_nothing_to_train_is_refused(tmp_path, optim_args):
    trainer = build("plain", tmp_path, model=tiny.model().requires_grad_(False), optim_args=optim_args)
    with pytest.raises(InputError, match="no trainable parameter"):
        trainer.train()
