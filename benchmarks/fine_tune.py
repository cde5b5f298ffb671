"""Whether `thinwire train --model` improves a model under the Lion vote, with no other option.

It runs the command on the start of a text, and judges the export with transformers alone, on the part that
follows and that the command has never read. Flags that it does not know go to the command. It downloads
the models.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from harness.common import print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["EleutherAI/pythia-70m", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@torch.no_grad()
def losses(name: str, text: str, tokens: int, contexts: list[int]) -> dict[int, float]:
    """At each context that the model has positions for."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0, :tokens]
    found = {}
    for context in contexts:
        if context <= min(model.config.max_position_embeddings, len(ids)):
            windows = ids.unfold(0, context, context)[:, None]
            found[context] = sum(model(window, labels=window).loss.item() for window in windows) / len(
                windows
            )
    return found


def core_minutes_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) / 60


def measure(
    name: str, training: str, held_out: str, args: argparse.Namespace, flags: list[str]
) -> list[tuple]:
    with tempfile.TemporaryDirectory() as scratch:
        data, out, began = Path(scratch, "text.txt"), Path(scratch, "out"), core_minutes_of_children()
        data.write_text(training)
        command = ["-m", "thinwire", "train", "--model", name, "--data", data, "--out", out]
        command += ["--optimizer", "vote", *flags]  # a later --optimizer wins
        subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
        minutes = core_minutes_of_children() - began
        own = json.loads((out / "run.json").read_text())["options"]["context"]
        rates = [json.loads(line)["lr"] for line in (out / "metrics.jsonl").read_text().splitlines()]
        contexts = sorted({own, *args.contexts})
        before, after = (losses(model, held_out, args.tokens, contexts) for model in (name, str(out)))
    run = f"{len(rates)} steps at context {own}, lr {max(rates):g}"
    return [(name, run, f"{minutes:.1f}", context, before[context], after[context]) for context in before]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--text", type=Path, required=True, help="a file of plain text")
    parser.add_argument("--characters", type=int, help="to train on (default: nine tenths of the text)")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--contexts", nargs="+", type=int, default=[512], help="besides the run's own")
    parser.add_argument("--tokens", type=int, default=8192, help="to judge on")
    args, flags = parser.parse_known_args()
    text = args.text.read_text()
    cut = args.characters or len(text) * 9 // 10
    rows = [row for name in args.models for row in measure(name, text[:cut], text[cut:], args, flags)]
    header = ["model", "run", "core-minutes", "judged at context", "loss before", "after"]
    print_table(header, [(*row, f"{before:.3f}", f"{after:.3f}") for *row, before, after in rows])
    sys.exit(not all(after < before for *_, before, after in rows))
