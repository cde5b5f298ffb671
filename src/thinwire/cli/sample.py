"""`thinwire sample`: text from a trained model."""

import math
from collections.abc import Iterator

import torch

from thinwire._utils.console import printable
from thinwire.checkpoint import load
from thinwire.comm import SoloGroup
from thinwire.errors import InputError
from thinwire.train.models import family_of
from thinwire.train.options import weight_dtype
from thinwire.train.run_folder import RunFolder


@torch.no_grad()
def sample(path: str, prompt: str, length: int, temperature: float, seed: int) -> None:
    if length < 1 or not 0 <= temperature < math.inf or not 0 <= seed < 2**63:
        raise InputError("--length must be at least 1, and --temperature and --seed finite and at least 0")
    folder = RunFolder(path)
    identity = folder.read_identity()
    if folder.has_current_results():
        family = family_of({**identity, "model": identity["model"] and str(folder.path)})
        model = family.read_export(folder.path)
    else:
        family = family_of(identity)
        model = family.build(weight_dtype(identity["optimizer"], identity["dtype"]))
        load(folder.checkpoint, model, None, group=SoloGroup())
    model.float().eval()
    generator, start = torch.Generator().manual_seed(seed), family.encode(prompt)

    def generate(tokens: list[int]) -> Iterator[int]:
        for _ in range(length):
            logits = family.logits(model, torch.tensor([tokens[-identity["context"] :]]))[0, -1].double()
            if not logits.isfinite().all():
                raise InputError(f"the model in {path} has diverged: train again with a lower --lr")
            odds = ((logits - logits.max()) / max(temperature, 1e-9)).exp()
            tokens.append(int(torch.multinomial(odds, 1, generator=generator)))
            yield tokens[-1]

    print(printable(prompt, keep="\n\t"), end="", flush=True)
    for text in family.decode(start, generate(list(start))):
        print(printable(text, keep="\n\t"), end="", flush=True)
    print()
