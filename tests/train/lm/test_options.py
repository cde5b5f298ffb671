"""The flags of `thinwire train`, and those that a resume inherits."""

import sys

import pytest

from thinwire.train.lm import TrainOptions


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--steps", "0"], "--steps must be"),
        (["--steps", "many"], "invalid int value"),
        (["--workers", "1000"], "at most 64"),
        (["--lr", "nan"], "--lr must be"),
        (["--betas", "0.9", "1"], "--betas"),
        (["--width", "30"], "multiple of --heads"),
        (["--width", "1000000", "--device", "cpu"], "GiB"),
        (["--optimizer", "sgd"], "invalid choice"),
        (["--stepz", "3"], "unrecognized arguments"),
        (["--data", "no\nsuch.txt"], "no such file"),
        (["--data", "~nobody-of-that-name.txt"], "no such file"),
        (["--accumulation", "2000000000", "--device", "cpu"], "GiB"),
        (["--text-column", "body"], "no --data"),
        (["--data", sys.executable], "binary file"),
        (["--context", "100000", "--batch-size", "1"], "too short"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line_and_writes_nothing(refused, tmp_path, options, cause):
    assert cause in refused("train", "--out", tmp_path / "out", *options)
    assert not any(tmp_path.iterdir())


def test_the_schedule_warms_up_and_decays_to_a_tenth():
    options = TrainOptions(steps=1000, lr=2.0, warmup=0.2)
    rates = [options.learning_rate(step) for step in (0, 99, 200, 600, 999)]
    assert rates == pytest.approx([0.01, 1.0, 2.0, 1.1, 0.2], abs=1e-4)


def test_a_resume_takes_what_it_is_not_given_from_the_run(tiny, finished):
    options = TrainOptions.from_flags({"out": str(finished[0]), "warmup": 0.3})
    assert (options.width, options.steps, options.lr, options.warmup) == (32, 300, 0.003, 0.3)
    assert options.data == (tiny[-1],) and options.workers is None
    assert (options.clip, TrainOptions.from_flags({"out": str(finished[0]), "overlap": True}).clip) == (1, 0)


def test_the_record_holds_the_defaults_that_had_an_effect():
    recorded = TrainOptions(optimizer="adamw", model="gpt2").recorded
    assert (recorded["lr"], recorded["clip"], recorded["seed"]) == (0.008, 1.0, 0)
    assert (recorded["betas"], TrainOptions(bits=0.2).recorded["betas"]) == ((0.9, 0.95), (0.9, 0.99))
    assert not {"sync_interval", "momentum_bits", "width"} & set(recorded)


@pytest.mark.parametrize(
    ("has_gpu", "words", "cause"),
    [
        (False, [], "no Apple GPU"),
        (True, ["--shard", "2"], "FSDP cannot run"),
        (True, ["--optimizer", "adamw"], "DDP cannot send"),
    ],
)
def test_what_mps_cannot_do_is_refused(refused, monkeypatch, tmp_path, has_gpu, words, cause):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: has_gpu)
    assert cause in refused("train", "--device", "mps", "--out", tmp_path, *words)
