"""The bias-only fine-tune of pythia-160m, which it downloads, on 2 workers.

The export is checked with transformers and safetensors alone. Other flags go to the recipe.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from harness.common import print_table
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

BLOCK, HELD_OUT = 128, 2**16
TRAINED = ("attention.query_key_value.bias", "attention.dense.bias", "mlp.dense_h_to_4h.bias")


@torch.no_grad()
def held_out_loss(name: str, text: str, sequences: int) -> float:
    """In one process and in fp32, on the first sequences of the text's last tenth."""
    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor([*tokenizer(text, verbose=False)["input_ids"], tokenizer.eos_token_id])
    windows = tokens[-min(len(tokens) // 10, HELD_OUT) :].unfold(0, BLOCK + 1, BLOCK)[:sequences]
    return sum(model(batch, labels=batch).loss.item() * len(batch) for batch in windows.split(4)) / len(
        windows
    )


def compare_weights(name: str, export: Path) -> list[tuple[str, str]]:
    before, after = load_file(cached_file(name, "model.safetensors")), load_file(export / "model.safetensors")
    same = {key: torch.equal(after[key].view(torch.uint8), before[key].view(torch.uint8)) for key in after}
    biases = [is_same for key, is_same in same.items() if key.endswith(TRAINED)]
    others = [is_same for key, is_same in same.items() if not key.endswith(TRAINED)]
    return [
        ("trained biases that changed", f"{biases.count(False)} of {len(biases)}"),
        ("other tensors that are bit-identical", f"{others.count(True)} of {len(others)}"),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, required=True, help="a plain text file")
    parser.add_argument("--model", default="EleutherAI/pythia-160m", help="with one model.safetensors")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2, help="of each worker")
    parser.add_argument("--sequences", type=int, default=32, help="to evaluate on")
    parser.add_argument("--out", type=Path, default=Path("runs/neox"))
    args, more = parser.parse_known_args()
    flags = {
        "model_name_or_path": args.model,
        "train_file": args.data,
        "output_dir": args.out,
        "workers": args.workers,
        "max_steps": args.steps,
        "per_device_train_batch_size": args.batch_size,
        "max_eval_samples": args.sequences,
        "overwrite_output_dir": True,
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "thinwire.recipes.finetune_neox", *words, *more], check=True)
    seconds, results = time.perf_counter() - began, json.loads((args.out / "results.json").read_text())
    reported = [results["held_out"][index]["loss"] for index in (0, -1)]
    names = (args.model, str(args.out / "model"))
    measured = [held_out_loss(name, args.data.read_text(), args.sequences) for name in names]
    rows = [
        ("held-out loss, as the recipe reports it", "{:.4f} to {:.4f}".format(*reported)),
        (
            "the same in transformers, from the checkpoint and the export",
            "{:.4f} to {:.4f}".format(*measured),
        ),
        *compare_weights(args.model, args.out / "model"),
        ("steps skipped for overflow", f"{results['skipped_steps']} of {results['step']}"),
        ("seconds, from start to export", f"{seconds:.0f}"),
    ]
    print_table([f"{args.model}, {args.workers} workers", "result"], rows)
