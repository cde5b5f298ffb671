"""The bias-only fine-tune, on a tiny random GPT-NeoX."""

import contextlib
import io
import json
import logging
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTNeoXConfig

from tests.support import tiny
from tests.support.interpreters import forked
from tests.train.commands import signal_in_step, summary_of, workers_of
from thinwire.cli.main import main
from thinwire.data import Corpus, write_tokens
from thinwire.errors import ThinwireWarning
from thinwire.recipes import finetune_neox
from thinwire.recipes.neox_options import parse

TRAINED = ("attention.query_key_value.bias", "attention.dense.bias", "mlp.dense_h_to_4h.bias")
TEXT = "".join(f"{n} and {n} make {2 * n}.\n" for n in range(49))  # 5 windows are held out
BLOCK = 16


def save_neox(folder, dtype, seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = GPTNeoXConfig(
        **sizes, **tiny.SPECIAL, max_position_embeddings=64, initializer_range=0.2, **settings
    )
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    """In fp16, as the published ones are, and with dropout."""
    return save_neox(tmp_path_factory.mktemp("neox"), torch.float16, hidden_dropout=0.1)


@pytest.fixture
def command(neox, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)

    def words(output="out", **changes):
        flags = {"model_name_or_path": neox, "train_file": tmp_path / "text.txt", "block_size": BLOCK}
        flags |= {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "max_steps": 4, "use_cpu": True}
        flags |= {"output_dir": tmp_path / output, **changes}
        return [f"--{name}={value}" for name, value in flags.items() if value is not None]

    return words


def tune(rank, words, stop_in=None):
    """Returns the exit status, and the notices and errors."""
    with (
        warnings.catch_warnings(),
        contextlib.redirect_stderr(io.StringIO()) as notices,
        mock.patch.object(logging.getLogger("thinwire"), "handlers", []),
        signal_in_step(finetune_neox.NeoxJob, stop_in),
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", ThinwireWarning)
        status = finetune_neox.main(words)
    return status, "\n".join(line for line in notices.getvalue().splitlines() if line.startswith("thinwire:"))


def succeed(pair, words):
    """The only notices are of options that a resume changes."""
    for status, notices in pair(tune, words):
        assert status == 0 and all("the run goes on with" in line for line in notices.splitlines()), notices


def errors_of(pair, words):
    statuses, errors = zip(*pair(tune, words), strict=True)
    assert all(statuses)
    return errors


def results(output):
    return json.loads((output / "results.json").read_text())


def weights(folder):
    return load_file(folder / "model.safetensors")


def changed(before, after):
    assert before.keys() == after.keys()
    return {k for k in before if not torch.equal(before[k].view(torch.uint8), after[k].view(torch.uint8))}


@torch.no_grad()
def held_out_loss(folder):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        AutoTokenizer.from_pretrained(folder),
    )
    tokens = torch.tensor([*tokenizer(TEXT)["input_ids"], tokenizer.eos_token_id])
    windows = tokens[-(len(tokens) // 10) :].unfold(0, BLOCK + 1, BLOCK)
    assert len(windows) == 5  # so the second worker has nothing in the last batch
    return model(windows, labels=windows).loss.item()


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), ("float16", 1e-2), ("bfloat16", 5e-2)])
def test_only_the_biases_move_and_the_export_has_the_reported_loss(
    pair, neox, command, tmp_path, dtype, tolerance
):
    succeed(pair, command(max_steps=12, eval_steps=5, dtype=dtype))
    export, history = tmp_path / "out/model", results(tmp_path / "out")["held_out"]
    assert [entry["step"] for entry in history] == [0, 5, 10, 12]
    assert history[0]["loss"] == pytest.approx(held_out_loss(neox), abs=tolerance)
    assert history[-1]["loss"] == pytest.approx(held_out_loss(export), abs=tolerance)
    assert history[-1]["loss"] < history[0]["loss"] - 0.1
    expected = {f"gpt_neox.layers.{layer}.{name}" for layer in range(2) for name in TRAINED}
    assert changed(weights(neox), weights(export)) == expected
    saved = [load_file(path) for path in (tmp_path / "out/checkpoint").rglob("*.safetensors")]
    assert all(tensor.dim() < 2 for tensors in saved for tensor in tensors.values())


def tune_unlike(rank, words, own):
    """Returns what `tune` does, and the first step's windows and gradients."""
    seen, job = {}, finetune_neox.NeoxJob
    losses, update = job._token_losses, job.update

    def noting_windows(self, windows):
        if torch.is_grad_enabled():
            seen.setdefault("windows", windows.tolist())
        return losses(self, windows)

    def noting_gradients(self):
        seen.setdefault("gradients", [p.grad.full_tensor().tolist() for p in self.model.parameters()])
        update(self)

    with mock.patch.multiple(job, _token_losses=noting_windows, update=noting_gradients):
        return *tune(rank, [*words, own[rank]]), seen


def test_workers_with_other_batches_count_by_their_samples(pair, command, tmp_path):
    start, batches = save_neox(tmp_path / "fp32", torch.float32), "--per_device_train_batch_size={}".format
    words = command(model_name_or_path=start, max_steps=2)
    (status, _, first), (_, _, second) = pair(tune_unlike, words, [batches(1), batches(3)])
    assert status == 0 and results(tmp_path / "out")["tokens"] == 2 * 4 * BLOCK
    assert results(tmp_path / "out")["held_out"][0]["loss"] == pytest.approx(held_out_loss(start), abs=1e-5)
    model = AutoModelForCausalLM.from_pretrained(start)
    windows = torch.tensor(first["windows"] + second["windows"])
    model(windows, labels=windows).loss.backward()
    expected = {name: param.grad for name, param in model.named_parameters() if name.endswith(TRAINED)}
    torch.testing.assert_close(
        list(map(torch.tensor, first["gradients"])), [expected[n] for n in sorted(expected)]
    )
    passes = ["--gradient_accumulation_steps=1", "--gradient_accumulation_steps=2"]
    assert "gather the weights together" in pair(tune_unlike, command("other"), passes)[0][1]


def test_it_trains_as_one_process_with_torchs_adam_does(pair, command, tmp_path):
    start = save_neox(tmp_path / "fp32", torch.float32)
    more = {"gradient_accumulation_steps": 2, "activation_checkpointing": True, "max_grad_norm": 0.2}
    succeed(pair, command(model_name_or_path=start, weight_decay=0.1, **more))
    model = AutoModelForCausalLM.from_pretrained(start)
    biases = {name: param for name, param in model.named_parameters() if name.endswith(TRAINED)}
    optimizer = torch.optim.AdamW(biases.values(), 1e-2, eps=1e-16, weight_decay=0.1)
    write_tokens(tmp_path / "tokens", [str(tmp_path / "text.txt")], BLOCK, tokenizer=tiny.tokenizer())
    for step in range(4):
        windows = Corpus(tmp_path / "tokens", BLOCK, wide=True).training_windows(0, step, 0, 8)
        optimizer.zero_grad()
        model(windows, labels=windows).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(biases.values(), 0.2) > 0.2
        optimizer.step()
    ours = weights(tmp_path / "out/model")
    for name, bias in biases.items():
        # Softmax ignores most of a key's bias, and Adam makes whole steps of that gradient's rounding errors.
        real = optimizer.state[bias]["exp_avg_sq"] > 1e-14
        assert real.float().mean() > 0.7
        torch.testing.assert_close(ours[name][real], bias.detach()[real], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_bits(pair, command, tmp_path):
    succeed(pair, command("whole", max_steps=8, dtype="float16", eval_steps=4))
    succeed(pair, command(max_steps=4, dtype="float16"))
    succeed(pair, command(max_steps=8, dtype="float16"))
    assert results(tmp_path / "out") == results(tmp_path / "whole")
    shutil.rmtree(tmp_path / "out/model")
    succeed(pair, command(max_steps=8))
    assert not changed(weights(tmp_path / "whole/model"), weights(tmp_path / "out/model"))


def test_a_signal_to_one_worker_saves_and_a_resume_takes_the_runs_options(pair, neox, command, tmp_path):
    succeed(pair, command("whole", seed=5))
    assert pair(tune, command(seed=5), 2) == ((130, ""), (130, ""))
    assert results(tmp_path / "out")["step"] == 2 and not (tmp_path / "out/model").exists()
    unset = dict.fromkeys(("block_size", "per_device_train_batch_size", "learning_rate", "max_steps"))
    unset |= dict.fromkeys(("model_name_or_path", "train_file"))
    assert pair(tune, command(**unset)) == ((0, ""), (0, ""))
    assert not changed(weights(tmp_path / "whole/model"), weights(tmp_path / "out/model"))
    assert summary_of(tmp_path / "out")["initial_val_loss"] == pytest.approx(held_out_loss(neox), abs=1e-5)
    assert main(["report", str(tmp_path / "out"), "--out", str(tmp_path / "report.html")]) == 0
    assert "not counted" in (tmp_path / "report.html").read_text()  # FSDP's bytes, which are not 0


@pytest.mark.slow
def test_overflows_lower_the_scale_and_a_resumed_run_keeps_it(pair, command, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder := save_neox(tmp_path / "steep", torch.float16))
    model.get_output_embeddings().weight.data *= 50
    model.save_pretrained(folder)
    steep = {"model_name_or_path": folder}
    succeed(pair, command("whole", max_steps=8, **steep))
    succeed(pair, command(max_steps=5, **steep))
    succeed(pair, command(max_steps=8, **steep))
    assert 0 < results(tmp_path / "out")["skipped_steps"] == results(tmp_path / "whole")["skipped_steps"] < 8
    assert not changed(weights(tmp_path / "whole/model"), weights(tmp_path / "out/model"))


@pytest.mark.slow
def test_under_torchrun_another_number_of_workers_finishes_the_epochs(pair, crowd, command, tmp_path):
    succeed(pair, command(max_steps=4))
    crowd.found(1, tune, 0, command(max_steps=None, num_train_epochs=0.5, learning_rate=0.02, workers=2))
    [(status, notices)] = crowd.results()
    assert (
        status == 0
        and "--learning_rate 0.02, where it had 0.01" in notices
        and "--workers 2 has no" in notices
    )
    found = results(tmp_path / "out")
    assert found["tokens"] == 4 * 64 + (found["step"] - 4) * 32
    assert 0 <= found["tokens"] - (len(TEXT) + 1) / 2 < 32
    assert found["held_out"][-1]["loss"] < found["held_out"][1]["loss"] < found["held_out"][0]["loss"]


@pytest.mark.slow
def test_another_run_is_refused_unless_it_may_overwrite(pair, command, tmp_path):
    succeed(pair, command(max_steps=2))
    (tmp_path / "other.txt").write_text(TEXT + "more")
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    for message, changes in {
        "another model": {"model_name_or_path": save_neox(tmp_path / "other", torch.float16, seed=1)},
        "other data": {"train_file": tmp_path / "other.txt"},
        "--block_size 16, not 8": {"block_size": 8},
        "its own model": {"model_name_or_path": tmp_path / "out/model", "overwrite_output_dir": True},
    }.items():
        assert all(message in error for error in errors_of(pair, command(**changes)))
    assert before == {path: path.read_bytes() for path in before}
    succeed(pair, command(max_steps=1, block_size=8, overwrite_output_dir=True))
    succeed(pair, command(max_steps=2, block_size=8))
    assert results(tmp_path / "out")["tokens"] == 2 * 4 * 8
    shutil.rmtree(tmp_path / "out/checkpoint")
    assert "no run to resume" in errors_of(pair, command())[0]
    for name in ("model", "summary.json"):
        shutil.move(tmp_path / "out" / name, tmp_path)
    assert "results.json would be overwritten" in errors_of(pair, command())[0]


def test_a_model_that_overflows_fp16_is_named_before_training(pair, command, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder := save_neox(tmp_path / "large", torch.float32))
    model.get_input_embeddings().weight.data *= 1e7
    model.save_pretrained(folder)
    for error in errors_of(pair, command(model_name_or_path=folder, dtype="float16")):
        assert "at step 0: use --dtype bfloat16" in error


@pytest.mark.parametrize(
    ("matrices", "norms", "declared", "expected"),
    [
        (torch.bfloat16, torch.bfloat16, "float16", torch.bfloat16),
        (torch.bfloat16, torch.float32, "float32", torch.bfloat16),
        (torch.float32, torch.float32, "bfloat16", torch.bfloat16),
        (torch.float16, torch.float32, "float16", torch.float16),
    ],
)
def test_on_a_gpu_a_model_from_bf16_runs_in_bf16(
    command, tmp_path, monkeypatch, matrices, norms, declared, expected
):
    folder = save_neox(tmp_path / "mixed", torch.float32)
    mixed = {name: t.to(norms if "norm" in name else matrices) for name, t in weights(folder).items()}
    save_file(mixed, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "dtype": declared}))
    options = parse(command(model_name_or_path=folder))
    _, is_from_bf16 = finetune_neox.NeoxModel(options).read_dtypes()
    monkeypatch.setattr(type(options), "uses_cuda", True)
    assert options.compute_dtype(is_from_bf16=is_from_bf16) == expected


def test_a_resume_compares_text_and_weights_by_content(pair, neox, command, tmp_path):
    succeed(pair, command(max_steps=1))
    moved = {
        "train_file": shutil.copy(tmp_path / "text.txt", tmp_path / "moved.txt"),
        "model_name_or_path": shutil.copytree(neox, tmp_path / "moved"),
    }
    succeed(pair, command(max_steps=2, **moved))
    assert [entry["step"] for entry in results(tmp_path / "out")["held_out"]] == [0, 1, 2]
    (tmp_path / "text.txt").write_text(TEXT.replace("make", "take"))
    assert all("other data" in error for error in errors_of(pair, command()))


def test_an_unfinished_copy_of_the_checkpoint_is_named_and_kept(pair, command, tmp_path):
    succeed(pair, command(max_steps=1))
    copy = shutil.copytree(tmp_path / "out/checkpoint", tmp_path / "copy/checkpoint")
    next(copy.glob("*/manifest.json")).unlink()
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    assert all("manifest.json" in error for error in errors_of(pair, command("copy")))
    assert before == {path: path.read_bytes() for path in before}


def test_bad_input_is_refused_before_any_worker_starts(command, gpt2, tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    (save_neox(tmp_path / "empty", torch.float16) / "model.safetensors").unlink()
    for message, changes in {
        "required: --train_file": {"train_file": None},
        "--workers must be at least 1": {"workers": 0},
        "--learning_rate must be finite": {"learning_rate": "nan"},
        "--max_grad_norm must be finite and at least 0": {"max_grad_norm": -1},
        "is a gpt2": {"model_name_or_path": gpt2},
        "found none of model.safetensors": {"model_name_or_path": tmp_path / "empty"},
        "too short": {"train_file": tmp_path / "short.txt"},
        "is a file": {"output_dir": tmp_path / "short.txt"},
    }.items():
        status, error = tune(0, command(**changes))
        assert status == 2 and message in error
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@forked()
def test_spawned_workers_stop_on_a_signal_with_a_checkpoint(pair, command, tmp_path):
    program = [sys.executable, "-m", "thinwire.recipes.finetune_neox", *command(max_steps=10**6, workers=2)]
    with subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        try:
            printed = ""
            while "tokens/s" not in printed:
                printed += (line := launcher.stdout.readline())
                assert line, printed
            children = list(map(psutil.Process, workers_of(launcher)))
            assert "devices: " in printed and "gloo" in printed and len(children) == 2
            for worker in children:
                assert worker.environ()["MALLOC_MMAP_THRESHOLD_"] == "1048576"
                assert {socket.laddr.ip for socket in worker.net_connections()} <= {"127.0.0.1", "::1"}
            launcher.terminate()
            printed = launcher.stdout.read()
            assert launcher.wait() == 130, printed
        finally:
            launcher.kill()
    step = results(tmp_path / "out")["step"]
    assert f"stopped at step {step}:" in printed and step > 0 and "leaked" not in printed
    succeed(pair, command(max_steps=step + 1))
    assert [entry["step"] for entry in results(tmp_path / "out")["held_out"]] == [0, step + 1]


def test_offload_changes_no_weight(pair, command, tmp_path):
    succeed(pair, command("plain", max_steps=2))
    statuses, notices = zip(*pair(tune, command("offloaded", max_steps=2, offload=True)), strict=True)
    assert statuses == (0, 0) and "offload saves no memory" in notices[0]
    assert not changed(weights(tmp_path / "plain/model"), weights(tmp_path / "offloaded/model"))
