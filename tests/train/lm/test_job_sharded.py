"""`thinwire train --shard`, as a user runs it. The launcher's tests have the runs that lose workers."""

import json
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support.fleet import free_port
from tests.support.interpreters import forked
from tests.train.commands import TINY, metrics_of, summary_of, thinwire
from thinwire.cli.main import main
from thinwire.train.gpt import ByteGPT

TEXT = "".join(f"{n} and {n} make {2 * n}.\n" for n in range(400))
# Of 9 windows, one of 4 workers gets 3, and so runs one more batch than the others.
SMALL = ["--batch-size", 2, "--eval-tokens", 9 * 16, "--device", "cpu"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def train(data):
    # An average has no ties, whose coins depend on where a weight lies in the ballot.
    return ["train", *TINY, *SMALL, "--data", data, "--optimizer", "average", "--clip", 0.5, "--steps", 12]


@pytest.fixture(scope="module")
def two_by_two(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("sharded")
    return out, thinwire(*train, "--workers", 4, "--shard", 2, "--accumulation", 2, "--out", out)


@pytest.fixture(scope="module")
def unsharded(train, tmp_path_factory):
    """Each of its two workers has the windows of one replica of `two_by_two`."""
    out = tmp_path_factory.mktemp("whole")
    thinwire(*train, "--workers", 2, "--batch-size", 8, "--out", out)
    return out


def losses_of(out):
    return [row["loss"] for row in metrics_of(out)]


def held_out_loss(logits_of, tokens):
    windows = torch.tensor(tokens[-(len(tokens) // 10) :]).unfold(0, 17, 16)[:9]
    return torch.nn.functional.cross_entropy(logits_of(windows[:, :-1]).mT, windows[:, 1:]).item()


@pytest.mark.slow
def test_a_replica_of_shards_learns_as_one_worker_with_their_batches(two_by_two, unsharded):
    out, done = two_by_two
    assert losses_of(out) == pytest.approx(losses_of(unsharded), rel=1e-4)
    summary = summary_of(out)
    assert (summary["workers"], summary["shard"], summary["replicas_identical"]) == (4, 2, True)
    assert summary["tokens"] == 12 * 4 * 2 * 2 * 16
    assert "replicas: 2 of 2 shards" in done.stdout and done.stderr == ""


def test_one_bit_a_parameter_passes_between_two_replicas(two_by_two):
    parameters = sum(param.numel() for param in ByteGPT(1, 32, 4, 16).parameters())
    *_, before, last = metrics_of(two_by_two[0])
    assert 1 < 8 * (last["bytes_sent"] - before["bytes_sent"]) / parameters < 1.1  # with padding and headers
    assert summary_of(two_by_two[0])["bits_per_param_step"] == 8 * last["bytes_sent"] / parameters / 12


def test_the_export_has_the_validation_loss_and_the_checkpoint_samples_alike(two_by_two, tmp_path, capsys):
    out, model = shutil.copytree(two_by_two[0], tmp_path / "copy"), ByteGPT(1, 32, 4, 16)
    model.load_state_dict(load_file(out / "model.safetensors"))
    assert summary_of(out)["val_loss"] == pytest.approx(held_out_loss(model, list(TEXT.encode())), rel=1e-5)
    assert main(["sample", str(out), "--length", "30"]) == 0
    from_export = capsys.readouterr().out
    for name in ("summary.json", "model.safetensors"):
        (out / name).unlink()
    assert main(["sample", str(out), "--length", "30"]) == 0
    assert capsys.readouterr().out == from_export


@pytest.mark.slow
def test_a_run_resumes_with_other_shards_or_none(train, two_by_two, unsharded, tmp_path):
    """The two runs swap their layouts, to one replica with the same windows, and still agree."""
    outs = [shutil.copytree(out, tmp_path / out.name) for out in (two_by_two[0], unsharded)]
    more = [*train, "--steps", 16]
    runs = [
        thinwire(*more, "--workers", 1, "--batch-size", 6, "--accumulation", 1, "--out", outs[0]),
        thinwire(*more, "--workers", 3, "--shard", 3, "--out", outs[1]),
    ]
    assert all("resuming at step 12" in run.stdout and "split anew" in run.stderr for run in runs)
    assert len(losses_of(outs[0])) == 16 and losses_of(outs[0]) == pytest.approx(losses_of(outs[1]), rel=1e-3)


@pytest.mark.slow
def test_a_baseline_all_reduces_its_shards_between_replicas(train, unsharded, tmp_path):
    options = ["--optimizer", "adamw", "--dtype", "fp16", "--accumulation", 2]
    done = thinwire(*train, *options, "--workers", 4, "--shard", 2, "--out", tmp_path)
    summary, losses = summary_of(tmp_path), losses_of(tmp_path)
    assert summary["replicas_identical"] and summary["bits_per_param_step"] == 32 and done.stderr == ""
    assert losses[0] == pytest.approx(losses_of(unsharded)[0], rel=1e-3) and losses[-1] < losses[0] - 0.5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@forked()
def test_a_pretrained_model_is_sharded_under_torchrun(data, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from tests.support import tiny

    source, out = tiny.save_model("gpt2", tmp_path / "gpt2"), tmp_path / "out"
    transformers.GenerationConfig(max_length=33).save_pretrained(source)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    job = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = ["--model", source, "--context", 16, "--lr", 0.003, "--steps", 8, "--data", data, "--out", out]
    command = ["-m", "torch.distributed.run", *job, "-m", "thinwire", "train", *SMALL, *options, "--shard", 2]
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "thinwire:" not in done.stderr, done.stderr

    tokens = [*tiny.tokenizer()(TEXT)["input_ids"], tiny.tokenizer().eos_token_id]
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (source, out)]
    before, after = (held_out_loss(lambda ids, model=model: model(ids).logits, tokens) for model in models)
    assert f"step 0/8  validation loss {before:.3f}" in done.stdout
    assert summary_of(out)["val_loss"] == pytest.approx(after, rel=1e-5) and after < before - 0.2
    assert json.loads((out / "generation_config.json").read_text())["max_length"] == 33
    assert main(["sample", str(out), "--length", "3"]) == 0


@pytest.mark.parametrize(
    ("options", "world", "cause"),
    [
        (["--shard", "0"], None, "--shard must be at least 1"),
        (["--shard", "3"], None, "and it is 4: start 3 or 6"),
        (["--shard", "4", "--workers", "2", "--elastic"], None, "and it is 2: start 4"),
        (["--shard", "2"], "5", "and it is 5: start 4 or 6"),
        (["--shard", "2", "--elastic"], "5", "and it is 5: start 4 or 6"),
    ],
    ids=str,
)
def test_workers_that_make_no_whole_replicas_are_refused(
    tmp_path, capsys, monkeypatch, options, world, cause
):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        job = {
            "RANK": 0,
            "WORLD_SIZE": world,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": ours.getsockname()[1],
        }
        for name, value in job.items() if world else ():
            monkeypatch.setenv(name, str(value))
        assert main(["train", "--out", str(tmp_path / "out"), *options]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_an_offloaded_run_has_the_losses_of_a_plain_one(train, unsharded, tmp_path):
    done = thinwire(*train, "--workers", 2, "--batch-size", 8, "--offload", "--out", tmp_path)
    assert "offload saves no memory" in done.stderr
    assert losses_of(tmp_path) == pytest.approx(losses_of(unsharded), rel=1e-4)
    assert summary_of(tmp_path)["replicas_identical"]
