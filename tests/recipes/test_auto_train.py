"""The example's configurations at their default, small size."""

import contextlib
import io
import re
import subprocess
import sys
import warnings

import pytest
import torch

from tests.auto.runs import fingerprint
from tests.support.pool import on_ranks
from thinwire.auto.cost import cluster
from thinwire.auto.search import selection
from thinwire.recipes import auto_train

SHARDED = "--distributed --load_strategy --use_fsdp --use_amp --use_module_replace"
LLAMA = f"--model_type llama {SHARDED} --use_checkpointing --user_created_dataloader"


def running(rank, flags):
    selection.LONGEST_TIMING = selection.LONGEST_PROFILE = cluster.LONGEST_PROBE_SECONDS = 0.02
    args, output, weights = auto_train.parse(["--datasize", "80", *flags.split()]), io.StringIO(), []
    with contextlib.redirect_stdout(output), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp8 is not applied")
        result, strategy = auto_train.accelerate(args)
        auto_train.train(args, result, lambda _: weights.append(fingerprint(result.model)))
    classes = {type(module).__name__ for module in result.model.modules()}
    attention = getattr(getattr(result.model, "config", None), "_attn_implementation", None)
    facts = {"methods": {name for name, _ in strategy}, "dropped": set(strategy.dropped), "classes": classes}
    return {**facts, "attention": attention, "weights": weights, "output": output.getvalue()}


def assert_learns(output):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)  \S+ ms a step", output)]
    assert len(losses) == 2 and losses[1] < losses[0] - 0.05


def test_the_toy_alone():
    assert_learns(running(0, "--model_type toy")["output"])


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
    ],
)
def test_bad_flags_get_one_line(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(auto_train, "route_notices", lambda show: None)
    assert auto_train.main(flags.split()) == 2
    assert message in capsys.readouterr().err


def test_under_torchrun(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    flags = ["--model_type", "toy", "--distributed", "--datasize", "80", "--load_strategy", "--use_fsdp"]
    command = [*launch, "--local-addr=127.0.0.1", "-m", "thinwire.recipes.auto_train", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    assert_learns(done.stdout)
    assert "zero 2" in done.stdout
