"""Muon, overlap, streaming and local SGD in `thinwire train`."""

import os
import signal
import subprocess

import pytest
from safetensors.torch import load_file

from tests.support.command import TEXT, run
from tests.support.fleet import free_address, wait_until
from tests.support.interpreters import forked
from tests.support.ranks import same_bits
from tests.train.commands import SIZES, THINWIRE, metrics_of, summary_of, thinwire, train_until_signal

LOCAL = ["--optimizer", "local", "--sync-interval", 7, "--compress", "int4", "--fragments", 2, "--delay", 2]


def weights_of(out):
    return list(load_file(out / "model.safetensors").values())


@pytest.mark.slow
def test_muon_learns_and_overlap_changes_nothing(tiny, tmp_path):
    common = [
        *tiny,
        "--optimizer",
        "muon",
        "--momentum-bits",
        8,
        "--workers",
        3,
        "--steps",
        40,
        "--accumulation",
        2,
    ]
    thinwire(*common, "--clip", 0, "--out", tmp_path / "plain")
    thinwire(*common, "--overlap", "--elastic", "--out", tmp_path / "overlapped")
    assert same_bits(weights_of(tmp_path / "plain"), weights_of(tmp_path / "overlapped"))
    assert summary_of(tmp_path / "plain")["val_loss"] < 3 < metrics_of(tmp_path / "plain")[0]["loss"]


def test_bytes_that_leave_early_are_counted(tmp_path):
    """The model is large enough for several buckets. A pair swaps one bit a parameter."""
    sizes = ["--width", 256, "--batch-size", 1, "--eval-tokens", 64]
    thinwire("train", *sizes, "--overlap", "--workers", 2, "--steps", 3, "--out", tmp_path)
    *_, before, last = (row["bytes_sent"] for row in metrics_of(tmp_path))
    assert 8 * (last - before) / summary_of(tmp_path)["parameters"] == pytest.approx(1, rel=0.01)


@pytest.mark.slow
@forked()
def test_fixed_workers_must_agree_on_overlap(tiny, tmp_path):
    host, port = free_address().split(":")
    job = {**os.environ, "MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    workers = [
        subprocess.Popen(
            [*THINWIRE, *map(str, tiny), *flags, "--timeout", "30", "--out", tmp_path],
            env={**job, "RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, flags in enumerate([["--overlap"], ["--clip", "0"]])
    ]
    complaints = [worker.communicate()[1] for worker in workers]
    assert "--overlap" in complaints[0] and all(worker.returncode > 0 for worker in workers), complaints


@pytest.mark.slow
@forked()
def test_local_sgd_stops_in_mid_round_and_resumes_exactly(tiny, tmp_path):
    common = [*tiny, *LOCAL, "--workers", 2, "--steps", 250]
    thinwire(*common, "--out", tmp_path / "unbroken")
    out = tmp_path / "stopped"
    with subprocess.Popen([*THINWIRE, *map(str, common), "--out", out], stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size, 100)
        process.send_signal(signal.SIGTERM)
    assert summary_of(out)["replicas_identical"] and not summary_of(out)["finished"]
    thinwire(*common, "--out", out)
    assert same_bits(weights_of(out), weights_of(tmp_path / "unbroken"))
    summary = summary_of(out)
    assert summary["replicas_identical"] and summary["val_loss"] < 2.5
    assert 4 / 7 < summary["bits_per_param_step"] < 6 / 7


@pytest.mark.parametrize(
    "flags", ["--optimizer streaming", "--optimizer local", pytest.param("--shard 2", marks=pytest.mark.slow)]
)
def test_at_a_number_of_bits_a_run_keeps_to_it_and_resumes_exactly(crowd, tmp_path, flags):
    """How often it evaluates and saves changes nothing either."""
    (tmp_path / "text.txt").write_text(TEXT)
    flags = " ".join([*SIZES, flags, "--bits 4 --steps 24 --batch-size 2 --eval-tokens 64"])
    workers, out = 4 if "--shard" in flags else 2, tmp_path / "out"
    run(crowd, tmp_path, f"{flags} --out whole", workers=workers)
    crowd.found(workers, train_until_signal, tmp_path, f"{flags} --eval-every 2 --save-every 5 --out out")
    assert set(crowd.results()) == {130} and summary_of(out)["replicas_identical"]
    assert 3 < summary_of(out)["steps"] < 24
    run(crowd, tmp_path, f"--shard {workers // 2} --eval-every 50 --out out", workers=workers)
    assert same_bits(weights_of(out), weights_of(tmp_path / "whole"))
    summary = summary_of(tmp_path / "whole")
    assert summary["replicas_identical"] and summary["val_loss"] < summary["initial_val_loss"] - 1
    assert 0.5 < summary["bits_per_param_step"] < 4


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--optimizer", "muon"], LOCAL], ids=["muon", "local"])
def test_sharded_and_elastic(tiny, tmp_path, flags):
    thinwire(*tiny, *flags, "--workers", 4, "--shard", 2, "--elastic", "--steps", 20, "--out", tmp_path)
    summary = summary_of(tmp_path)
    assert summary["replicas_identical"] and summary["val_loss"] < metrics_of(tmp_path)[0]["loss"] - 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--overlap --clip 1", "cannot go with --clip"),
        ("--overlap --dtype fp16", "loss scaling"),
        ("--overlap --optimizer local", "no effect on local"),
        ("--compress int4", "is for --optimizer local"),
        ("--optimizer muon --bits 1", "no effect on muon"),
        ("--optimizer streaming --delay 2", "no effect on streaming"),
        ("--optimizer local --bits 1 --compress int4", "leave out --compress"),
        ("--bits 1 --overlap", "--overlap is for a vote, and --bits for streaming"),
        ("--bits 0", "above 0"),
        ("--bits nan", "finite"),
        ("--bits many", "a number such as 0.2, or auto"),
        ("--optimizer adamw --momentum-bits 8", "no effect on adamw"),
        ("--optimizer local --fragments 4 --delay 13", "has no room"),
        ("--optimizer local --outer-momentum 1", "below 1"),
    ],
)
def test_what_cannot_work_is_refused(refused, flags, message):
    assert message in refused("train", *flags.split())
