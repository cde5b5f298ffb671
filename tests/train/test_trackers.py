"""What `thinwire train` reports, read back from TensorBoard's event files and wandb's offline runs."""

import json
import os
import shutil
import signal
import struct
import sys
import threading
import time
from unittest import mock

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from tests.support.command import TEXT, train
from thinwire.errors import InputError, ThinwireWarning
from thinwire.train import trackers
from thinwire.train.lm.job import LanguageModelJob
from thinwire.train.lm.joining import describe_run
from thinwire.train.lm.options import TrainOptions
from thinwire.train.trackers import Reporter, TrackedRun

TINY = "--layers 1 --width 32 --context 16 --out run --eval-every 2"
_BLOCK, _HEADER = 2**15, 7  # of LevelDB's log format, which wandb writes


def tensorboard_curves(folder):
    """As TensorBoard's server reads them."""
    events = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
        for tag in events.PluginTagToContent("scalars")
    }


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        if (left := -at % _BLOCK) and left < _HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + _HEADER : at + _HEADER + length], at + _HEADER + length
        if kind in (1, 4):  # a record, or its last part
            yield Record.FromString(whole)
            whole = b""


def wandb_curves(folder):
    """Returns the ids of the runs in it too."""
    curves, ids = {}, set()
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in wandb_records(path):
            ids |= {record.run.run_id} - {""}
            row = {
                item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item
            }
            for name in row.keys() - {"train/global_step"}:
                if not name.startswith("_"):
                    curves.setdefault(name, []).append((row["train/global_step"], row[name]))
    return curves, ids


def finish_wandb():
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # a forked worker runs no exit handler


def on_training(rank, folder, words):
    assert os.environ["WANDB_MODE"] == "offline"
    try:
        status, text = train(folder, f"{TINY} {words}")
    finally:
        finish_wandb()
    assert status == 0, text
    return text


def on_hugging_face(rank, folder, optim_args):
    from tests.hf.trainers import build, dataset

    assert os.environ["WANDB_MODE"] == "offline"
    options = {"include_num_input_tokens_seen": "all", "eval_strategy": "steps", "logging_steps": 2}
    options |= {"report_to": ["tensorboard", "wandb"], "optim_args": optim_args}
    with mock.patch.dict(os.environ, WANDB_DIR=str(folder), TENSORBOARD_LOGGING_DIR=f"{folder}/tensorboard"):
        try:
            build(
                "plain", folder, extra={"eval_dataset": dataset("plain").select(range(4))}, **options
            ).train()
        finally:
            finish_wandb()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path


def rows_of(folder):
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def test_a_missing_package_is_an_error_before_training(refused, tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    line = refused(*tiny, "--report-to", "tensorboard", "wandb", "--out", tmp_path / "run")
    assert "pip install wandb" in line and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_both_trackers_get_the_trainers_metrics(pair, folder):
    pair(on_hugging_face, folder, "optimizer=streaming,bits=4")
    pair(on_training, folder, "--bits 4 --steps 6 --report-to tensorboard wandb")
    ours, theirs = tensorboard_curves(folder / "run/tensorboard"), tensorboard_curves(folder / "tensorboard")
    (in_wandb, ids), (theirs_in_wandb, _) = wandb_curves(folder / "run"), wandb_curves(folder)

    # The Trainer also times its evaluations, and sums up at the end.
    timings = {f"eval/{name}" for name in ("runtime", "samples_per_second", "steps_per_second")}
    totals = {f"train/{name}" for name in ("train_loss", "total_flos")}
    totals |= {f"train/train_{name}_per_second" for name in ("samples", "steps")}
    assert ours.keys() == in_wandb.keys() == theirs.keys() - timings - totals
    assert theirs_in_wandb.keys() - timings == ours.keys() - {"train/train_runtime"}  # that is in its summary

    assert len(ids) == len(list(folder.glob("run/tensorboard/*"))) == 1  # from one of the two workers
    for tag, curve in ours.items():
        assert dict(curve) == pytest.approx(dict(in_wandb[tag]))
    rows = rows_of(folder)
    for tag, name in {"train/loss": "loss", "train/learning_rate": "lr", "eval/loss": "val_loss"}.items():
        assert in_wandb[tag] == [(row["step"], row[name]) for row in rows if name in row]
    summary = json.loads((folder / "run/summary.json").read_text())
    bits = [value for _, value in in_wandb["train/bits_per_param_step"]]
    assert sum(bits) / 6 == pytest.approx(8 * summary["bytes_sent"] / summary["parameters"] / 6)


@pytest.mark.slow
def test_a_resume_after_a_crash_goes_on_in_the_same_curves(pair, folder):
    pair(on_training, folder, "--optimizer vote --steps 2 --report-to tensorboard wandb")
    shutil.copytree(folder / "run/checkpoint", folder / "at-step-2")
    pair(on_training, folder, "--steps 5")  # which inherits the flag
    shutil.rmtree(folder / "run/checkpoint")
    shutil.move(folder / "at-step-2", folder / "run/checkpoint")
    (folder / "run/summary.json").unlink()
    pair(on_training, folder, "--steps 4")
    losses = [(row["step"], pytest.approx(row["loss"])) for row in rows_of(folder)]
    assert tensorboard_curves(folder / "run/tensorboard")["train/loss"] == losses and len(losses) == 4
    curves, ids = wandb_curves(folder / "run")
    assert len(ids) == 1 and {step for step, _ in curves["train/loss"]} == {1, 2, 3, 4, 5}


def on_leaving_first(folder):
    """The first worker is asked to stop in its third step."""
    backward = LanguageModelJob.backward

    def interrupted(job):
        if job.worker.number == 0 and job.totals.step == 2:
            while not all(list(folder.glob(files)) for files in ("run/tensorboard/*", "run/wandb/*/*.wandb")):
                time.sleep(0.05)
            time.sleep(1)  # the trackers order their files by the second in which each began
            signal.raise_signal(signal.SIGTERM)  # a shell's background job ignores SIGINT
        return backward(job)

    with mock.patch.object(LanguageModelJob, "backward", interrupted):
        try:
            return train(folder, f"{TINY} --elastic --optimizer vote --steps 8 --report-to tensorboard wandb")
        finally:
            finish_wandb()


@pytest.mark.slow
def test_the_next_leader_of_an_elastic_run_goes_on_in_the_same_curves(crowd, folder):
    crowd.found(2, on_leaving_first, folder)
    _, (status, text) = crowd.results()
    assert status == 0, text
    curves, ids = wandb_curves(folder / "run")
    assert len(ids) == 1 and len(list(folder.glob("run/tensorboard/*"))) == 2
    assert sorted(step for step, _ in curves["train/loss"]) == list(range(1, 9))
    members = tensorboard_curves(folder / "run/tensorboard")["train/members"]
    assert len(members) == 8 and (members[0], members[-1]) == ((1, 2), (8, 1))


@pytest.mark.slow
def test_a_run_outlives_a_tracker_that_fails(pair, folder):
    (folder / "run").mkdir()
    (folder / "run/tensorboard").write_text("a file, where the events need a folder")
    first, second = pair(on_training, folder, "--optimizer vote --steps 3 --report-to tensorboard")
    assert first.count("reporting to tensorboard has stopped") == 1 and "tensorboard" not in second
    assert len(rows_of(folder)) == 3


@pytest.mark.parametrize(("steps", "problem"), [(2, "has not finished"), (9, "5 steps behind")])
def test_nothing_waits_for_a_tracker_that_hangs(tmp_path, monkeypatch, steps, problem):
    release = threading.Event()
    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda *_: release.wait())
    monkeypatch.setattr(trackers, "_BACKLOG", 5)
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0.01)
    reporter = Reporter("wandb", TrackedRun(tmp_path, "id", {}))
    with pytest.warns(ThinwireWarning, match=problem) as warned:
        for step in range(steps):
            reporter.report(step, {}, term=0)
        reporter.close()
    release.set()
    assert len(warned) == 1


def test_a_joiner_is_not_told_to_report():
    options = TrainOptions(report_to=("wandb",), optimizer="vote")
    assert "report_to" in options.recorded and "report_to" not in describe_run(options)["options"]
    assert "report_to" not in TrainOptions(report_to=("none",), optimizer="vote").recorded


def test_none_beside_a_tracker_is_refused():
    with pytest.raises(InputError, match="--report-to none"):
        TrainOptions(report_to=("none", "wandb"))
