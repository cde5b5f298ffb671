"""Bytes that an AsyncTrainer step sends on rate-limited test hosts, against the plain loop. Needs root.

Both train the whole of a 10M-parameter GPT-2 with accumulation 2. The count is the kernel's, for the
busiest host, from before the first step to after the last. The Trainer logs every 5 steps.
"""

import argparse
import tempfile

import torch
import torch.distributed as dist
from harness import slowlink
from harness.common import print_table, small_gpt2

import thinwire


def plain_loop(blocks: torch.Tensor) -> None:
    model = small_gpt2()
    optimizer = thinwire.Lion(model.parameters(), lr=1e-4)
    for batches in blocks.view(-1, 2, dist.get_world_size(), 2, 64)[:, :, dist.get_rank()]:
        optimizer.zero_grad()
        for batch in batches:
            model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()


def trainer(blocks: torch.Tensor) -> None:
    from transformers import TrainingArguments

    from thinwire.hf import AsyncTrainer

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
        quiet = {"disable_tqdm": True, "log_on_each_node": False, "dataloader_pin_memory": False}
        args = TrainingArguments(folder, use_cpu=True, logging_steps=5, save_strategy="no", **sizes, **quiet)
        AsyncTrainer(
            small_gpt2(), args, train_dataset=[{"input_ids": b, "labels": b} for b in blocks]
        ).train()


def work(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    blocks = torch.randint(
        8192, (args.steps * args.hosts * 4, 64), generator=torch.Generator().manual_seed(0)
    )
    sent = []
    for train in (plain_loop, trainer):
        dist.barrier()
        before = slowlink.own_sent_bytes()
        train(blocks)
        dist.barrier()
        sent.append(slowlink.own_sent_bytes() - before)
    busiest = torch.tensor(sent)
    dist.all_reduce(busiest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        totals = dict(zip(("plain loop", "AsyncTrainer"), busiest.tolist(), strict=True))
        rows = [
            (name, f"{n // args.steps:,}", f"{n / totals['plain loop']:.3f}") for name, n in totals.items()
        ]
        print_table(["loop", "bytes a step", "over the plain loop's"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    slowlink.run_script(args.hosts, args.rate, lambda: work(args))
