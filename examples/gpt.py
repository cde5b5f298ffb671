"""Trains a small byte-level GPT with streaming, on machines that may come and go.

    thinwire run --listen 10.0.0.1:29501 examples/gpt.py      # prints the command for the other machines

It learns from `--data FILE`, or by default from a file of Python's own library. Every machine needs
the same text. Each saves checkpoints in `--out`, and the same command resumes a stopped run.
"""

import argparse
import contextlib
import os
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import thinwire
from thinwire.errors import NoCheckpointError


class Block(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        x = self.tokens(text[:, :-1]) + self.positions.weight
        return nn.functional.cross_entropy(self.head(self.blocks(x)).transpose(1, 2), text[:, 1:])


def main() -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path(sysconfig.get_path("stdlib"), "argparse.py"))
    parser.add_argument("--out", type=Path, default=Path("runs/gpt"))
    parser.add_argument("--epochs", type=float, default=4)
    parser.add_argument("--batch-size", type=int, default=16, help="it may differ between machines")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--save-every", type=int, default=100)
    args = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    group = thinwire.ElasticGroup.from_env()

    text = torch.frombuffer(bytearray(args.data.read_bytes()), dtype=torch.uint8)
    windows = text.unfold(0, args.context + 1, args.context)
    train_set, held_out = windows[:-32], windows[-32:]
    sampler = thinwire.ElasticSampler(train_set, args.batch_size, group, epochs=args.epochs)

    torch.manual_seed(0)
    model = GPT(args.layers, args.width, args.context).to(device)
    optimizer = thinwire.StreamingMuon(model, lr=1e-2, group=group)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=len(sampler))

    # A machine that joins a running run is sent all of this by the others.
    with contextlib.suppress(NoCheckpointError):
        extra = thinwire.load(args.out / "checkpoint", model, optimizer)
        scheduler.load_state_dict(extra["scheduler"])
        sampler.load_state_dict(extra["sampler"])

    for batch in DataLoader(train_set, batch_sampler=sampler):
        optimizer.zero_grad()
        loss = model(batch.to(device, torch.long))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # does not wait for the link
        group.report(loss=loss)  # for `thinwire status`

        # `optimizer.steps` counts the samples of all machines, so one call may add no step or several.
        while scheduler.last_epoch < optimizer.steps:
            scheduler.step()
        if optimizer.every(20, together=False) and group.machine.rank == 0:
            print(f"step {optimizer.steps} of {len(sampler)}: loss {loss.item():.3f}")
        if optimizer.every(args.save_every):
            extra = {"scheduler": scheduler.state_dict(), "sampler": sampler.state_dict()}
            thinwire.save(args.out / "checkpoint", model, optimizer, extra=extra)

    optimizer.sync()
    group.close()
    if group.machine.rank == 0:
        with torch.no_grad():
            print(f"held-out loss {model.eval()(held_out.to(device, torch.long)).item():.3f}")
        thinwire.export(args.out / "model", model)
    return model


if __name__ == "__main__":
    main()
