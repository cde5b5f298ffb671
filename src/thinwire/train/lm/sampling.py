"""Generates text from the model of a run."""

import math
from collections.abc import Iterator

import torch

from thinwire.checkpoint import load
from thinwire.comm import SoloGroup
from thinwire.errors import InputError
from thinwire.train.lm.models import model_source
from thinwire.train.lm.options import PROGRAM, run_folder, weight_dtype
from thinwire.train.run_record import read_record


def sample(path: str, prompt: str, length: int, temperature: float, seed: int) -> Iterator[str]:
    """Loads the model at once, and returns the pieces of text that follow `prompt` as they are drawn."""
    if length < 1 or not 0 <= temperature < math.inf or not 0 <= seed < 2**63:
        raise InputError("--length must be at least 1, and --temperature and --seed finite and at least 0")
    folder = run_folder(path, None)
    record = folder.resumed() or read_record(folder.path)
    if record is None or record.program != PROGRAM:
        raise InputError(f"{folder.path} holds no run of `{PROGRAM}`")
    options = record.options
    if folder.has_current_results():
        source = model_source({**options, "model": options["model"] and str(folder.path)})
        model = source.read_export(folder.path)
    else:
        source = model_source(options)
        model = source.build(weight_dtype(options["optimizer"], options["dtype"]))
        load(folder.checkpoint, model, None, group=SoloGroup())
    model.float().eval()
    generator, start = torch.Generator().manual_seed(seed), source.encode(prompt)

    @torch.no_grad()
    def generate(tokens: list[int]) -> Iterator[int]:
        for _ in range(length):
            logits = source.logits(model, torch.tensor([tokens[-options["context"] :]]))[0, -1].double()
            if not logits.isfinite().all():
                raise InputError(f"the model in {path} has diverged: train again with a lower --lr")
            odds = ((logits - logits.max()) / max(temperature, 1e-9)).exp()
            tokens.append(int(torch.multinomial(odds, 1, generator=generator)))
            yield tokens[-1]

    return source.decode(start, generate(list(start)))
