"""The example's configurations at their default, small size."""

import contextlib
import io
import logging
import math
import os
import re
import signal
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch

from tests.auto.runs import fingerprint
from tests.support.interpreters import forked
from tests.support.pool import on_ranks
from tests.train.commands import metrics_of, signal_in_step, summary_of
from thinwire.auto.cost import cluster
from thinwire.auto.search import selection
from thinwire.cli.main import main
from thinwire.recipes import auto_train

SHARDED = "--distributed --load_strategy --use_fsdp --use_amp --use_module_replace"
LLAMA = f"--model_type llama {SHARDED} --use_checkpointing --user_created_dataloader"


def running(rank, flags, stop_in=None):
    selection.LONGEST_TIMING = selection.LONGEST_PROFILE = cluster.LONGEST_PROBE_SECONDS = 0.02
    jobs, weights, update = [], [], auto_train.AutoJob.update

    def watched_update(job):
        update(job)
        jobs.append(job)
        weights.append(fingerprint(job.model))

    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        warnings.catch_warnings(),
        mock.patch.dict(os.environ, LOCAL_RANK=str(rank)),
        mock.patch.object(logging.getLogger("thinwire"), "handlers", []),
        mock.patch.object(auto_train.AutoJob, "update", watched_update),
        signal_in_step(auto_train.AutoJob, stop_in),
    ):
        warnings.filterwarnings("ignore", "fp8 is not applied")
        assert auto_train.main(["--datasize", "80", *flags.split()]) == (130 if stop_in else 0)
    model, strategy = jobs[0].model, jobs[0].strategy
    classes = {type(module).__name__ for module in model.modules()}
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    facts = {"methods": {name for name, _ in strategy}, "dropped": set(strategy.dropped), "classes": classes}
    return {**facts, "attention": attention, "weights": weights, "output": output.getvalue()}


def assert_learns(output):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)  \S+ ms a step", output)]
    assert len(losses) == 3 and losses[2] < losses[1] - 0.05  # steps 1, 10 and 20


def test_the_toy_alone_learns_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_learns(running(0, "--model_type toy")["output"])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "methods",
    [
        SHARDED,
        "--load_strategy --use_local_sgd --local_sgd_sync_interval 4",
        "--load_strategy --use_streaming --bits 4",
    ],
)
def test_a_signal_to_one_rank_saves_and_a_resume_in_mid_epoch_has_the_same_bits(tmp_path, methods):
    """GPT-2 has dropout, so the random state must be right too."""
    flags, folder = f"--model_type gpt2 --layer_num 1 {methods}", f"--output_dir {tmp_path}/out"
    whole, _ = on_ranks(2, running, flags)
    stopped, _ = on_ranks(2, running, f"{flags} {folder}", 3)
    resumed, _ = on_ranks(2, running, folder)
    assert 3 <= len(stopped["weights"]) < 10 and stopped["weights"] + resumed["weights"] == whole["weights"]
    assert summary_of(tmp_path / "out")["initial_val_loss"] == pytest.approx(math.log(256), abs=0.1)
    assert [row["step"] for row in metrics_of(tmp_path / "out")] == list(range(1, 21))
    assert main(["report", str(tmp_path / "out"), "--out", str(tmp_path / "report.html")]) == 0
    assert ("not counted" in (tmp_path / "report.html").read_text()) == (methods == SHARDED)


def test_a_run_that_overwrites_another_replaces_its_checkpoint_at_once(tmp_path, monkeypatch):
    flags = f"--model_type toy --load_strategy --output_dir {tmp_path}"
    whole = running(0, flags)
    assert "without --overwrite_output_dir" in running(0, f"{flags} --overwrite_output_dir", 2)["output"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(auto_train.AutoJob, "update", lambda job: 1 / 0)
        running(0, f"{flags} --overwrite_output_dir")
    assert running(0, flags)["weights"] == whole["weights"]


@pytest.mark.slow
@forked()
def test_ctrl_c_saves_and_the_same_command_resumes(tmp_path):
    flags = ["--model_type", "toy", "--load_strategy", "--datasize", "400000", "--output_dir", tmp_path]
    command, step = [sys.executable, "-m", "thinwire.recipes.auto_train", *flags], 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for opening in ("step", "resuming at step"):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            first = next(line for line in process.stdout if "validation loss" in line)
            process.send_signal(signal.SIGINT)
            rest = process.stdout.read()
        assert first.startswith(f"{opening} {step}/") and process.returncode == 130
        step = metrics_of(tmp_path)[-1]["step"]
        assert f"stopped at step {step}:" in rest


def test_a_resume_keeps_the_strategy_that_the_search_found(tmp_path, monkeypatch):
    stopped = running(0, flags := f"--model_type toy --output_dir {tmp_path}", 10)
    monkeypatch.setattr(selection.Search, "run", lambda _: pytest.fail("it searches again"))
    resumed = running(0, flags)
    assert resumed["methods"] == stopped["methods"] and len(resumed["weights"]) == 10


def test_the_toy_on_two_ranks():
    first, second = on_ranks(2, running, "--model_type toy --distributed --optim_grouped_params")
    assert_learns(first["output"])
    assert "parallel_mode" in first["methods"] and second["output"] == ""


def test_gpt2():
    first, _ = on_ranks(2, running, f"--model_type gpt2 {SHARDED}")
    assert_learns(first["output"])
    assert first["methods"] == {"parallel_mode", "fsdp", "amp_native", "module_replace"}
    assert first["attention"] == "sdpa"


@pytest.mark.parametrize("fp8", ["", "--use_fp8", "--use_fp8 --emulate_fp8"])
def test_llama(fp8):
    first, _ = on_ranks(2, running, f"{LLAMA} {fp8}")
    assert_learns(first["output"])
    assert "checkpoint" in first["methods"] and "LlamaRMSNorm" not in first["classes"]
    if not torch.cuda.is_available():
        assert ("Float8Linear" in first["classes"]) == ("emulate" in fp8)
        assert first["dropped"] == ({"fp8"} if fp8 == "--use_fp8" else set())


def test_replicas_differ_between_syncs_and_agree_after_them():
    flags = "--use_local_sgd --local_sgd_sync_interval 5 --local_sgd_warmup_steps 10 --outer_optim_class sgd"
    ranks = on_ranks(4, running, f"--model_type llama {SHARDED} {flags}")
    assert_learns(ranks[0]["output"])
    for shard in (0, 1):
        pairs = zip(ranks[shard]["weights"], ranks[shard + 2]["weights"], strict=True)
        assert [step for step, (a, b) in enumerate(pairs, 1) if a == b] == [*range(1, 11), 15, 20]


def tensor_parallel_losses(rank, kind, methods):
    torch.manual_seed(0)
    example = auto_train.example_for(auto_train.parse(["--model_type", kind]))
    for module in example.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    _, result, _ = auto_train.auto_accelerate(
        example.model, torch.optim.AdamW, load_strategy=methods, device="cpu"
    )
    losses = []
    for step in range(3):
        result.optim.zero_grad()
        (loss := result.model(**example.dataset[4 * step : 4 * step + 4]).loss).backward()
        result.optim.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_transformers_models_keep_their_losses_when_split_fused_and_recomputed(kind):
    methods = ["tensor_parallel", "module_replace", "checkpoint"]
    expected = pytest.approx(tensor_parallel_losses(0, kind, []), rel=1e-5)
    assert on_ranks(2, tensor_parallel_losses, kind, methods) == [expected] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_type toy --distributed", "needs a launcher"),
        ("--model_type llama --hidden_size 30", "multiple of 8"),
        ("--model_type toy --batchsize 0", "at least 1"),
        ("--epoch 1", "required: --model_type"),
        ("--model_type toy --output_dir=", "--output_dir is empty"),
    ],
)
def test_bad_flags_get_one_line(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(auto_train, "route_notices", lambda show: None)
    assert auto_train.main(flags.split()) == 2
    assert message in capsys.readouterr().err


@forked()
def test_under_torchrun(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    flags = ["--model_type", "toy", "--distributed", "--datasize", "80", "--load_strategy", "--use_fsdp"]
    command = [*launch, "--local-addr=127.0.0.1", "-m", "thinwire.recipes.auto_train", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    assert_learns(done.stdout)
    assert "zero 2" in done.stdout


def test_the_flag_for_offload_names_its_method():
    assert auto_train.methods_for(auto_train.parse(["--model_type", "toy", "--use_offload"]), 1) == [
        "offload"
    ]
