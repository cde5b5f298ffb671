"""The recipes on pretrained models, with 2 workers on CPU. It downloads distilgpt2 and SmolLM2-135M.

distilgpt2 takes 50 steps of 1,024 tokens, under the vote and under Lion with DDP, at each rate. SmolLM2, in 4
bits, takes 30 steps of SFT, and then 30 of DPO.

For the published figures, --questions is the test split of GSM8K (Cobbe et al., 2021), with the fields
`question` and `answer`. Each row of --pairs has a `question`, its reference solution as `response_j`, and as
`response_k` the first published model solution that the data set marks wrong. The two also differ in style,
so the accuracy shows that DPO works, and not that the model has learnt arithmetic.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from harness.common import print_table

COMMON = "--lion --eval_on_start --save_strategy no --logging_steps 10 --disable_tqdm --overwrite_output_dir"
PRETRAIN = """--model_name_or_path distilbert/distilgpt2 --do_train --do_eval --block_size 128 --max_steps 50
    --per_device_train_batch_size 4 --warmup_steps 5 --weight_decay 0.1"""
LORA = "--async_grad --activation_checkpointing False --per_device_eval_batch_size 1 --warmup_steps 3"
SFT = f"""{LORA} --model_name HuggingFaceTB/SmolLM2-135M --seq_length 256 --max_steps 30
    --per_device_train_batch_size 2 --learning_rate 5e-4 --size_valid_set 120"""
DPO = f"""{LORA} --max_length 384 --max_steps 30 --per_device_train_batch_size 1
    --gradient_accumulation_steps 2 --learning_rate 2e-4 --size_valid_set 100
    --eval_strategy no --eval_on_start False"""


def run_recipe(name: str, flags: str, data: str, output: Path, *more: str) -> tuple[dict, dict]:
    """Returns the metrics from before training, if there are any, and from after it."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words = [*f"{COMMON} {flags}".split(), "--train_file", data, "--output_dir", str(output), *more]
    command = [sys.executable, *torchrun, "-m", f"thinwire.recipes.{name}", *words]
    subprocess.run(
        command, check=True, env={"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    )
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return history[0], json.loads((output / "eval_results.json").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="to continue distilgpt2 on")
    parser.add_argument("--rates", nargs="+", default=["5e-5", "1e-4"], help="for that")
    parser.add_argument("--questions", help="for SFT")
    parser.add_argument("--pairs", help="for DPO, which starts from the SFT in --out")
    parser.add_argument("--out", type=Path, default=Path("runs/real-models"))
    args = parser.parse_args()
    rows = []
    for rate, method in itertools.product(args.rates, ("vote", "ddp")) if args.text else ():
        more = ["--learning_rate", rate, *(["--async_grad"] if method == "vote" else [])]
        before, after = run_recipe("run_clm", PRETRAIN, args.text, args.out / method, *more)
        perplexities = (f"{metrics['eval_perplexity']:.2f}" for metrics in (before, after))
        rows.append((f"run_clm, {method}, lr {rate}: perplexity", *perplexities))
    if args.questions:
        before, after = run_recipe("sft_llama2", SFT, args.questions, args.out / "sft")
        rows.append(("sft_llama2: loss", f"{before['eval_loss']:.3f}", f"{after['eval_loss']:.3f}"))
    if args.pairs:
        start = ["--model_name_or_path", str(args.out / "sft/final_checkpoint")]
        _, after = run_recipe("dpo_llama2", DPO, args.pairs, args.out / "dpo", *start)
        rows.append(("dpo_llama2: reward accuracy", "", f"{after['eval_rewards/accuracies']:.2f}"))
    print_table(["held out", "before", "after"], rows)
