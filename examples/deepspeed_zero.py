"""`thinwire.FusedLion` as the optimizer of DeepSpeed's ZeRO, on GPUs or CPUs.

    pip install deepspeed
    torchrun --standalone --nproc-per-node 2 examples/deepspeed_zero.py --stage 3 --offload

ZeRO sends whole gradients, so it needs fast links. The model learns to tell which of ten numbers is the
largest, so it needs no download. On CPUs, DeepSpeed first compiles an extension, which takes a while.
"""

import argparse

import deepspeed
import torch
from torch import nn

import thinwire  # in place of: from deepspeed.ops.lion import FusedLion

STEPS, BATCH_SIZE = 60, 64


def main() -> deepspeed.DeepSpeedEngine:
    parser = argparse.ArgumentParser()
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], default=2)
    parser.add_argument("--offload", action="store_true", help="keep the optimizer on the CPU")
    args = parser.parse_args()

    config = {
        "train_micro_batch_size_per_gpu": BATCH_SIZE,
        "zero_optimization": {
            "stage": args.stage,
            "offload_optimizer": {"device": "cpu" if args.offload else "none"},
            "reduce_bucket_size": 10_000,  # the default takes 2 GB, which suits a larger model
        },
        # DeepSpeed asks for the first with any optimizer that it does not know, and the second to offload it.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    model = nn.Sequential(nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = thinwire.FusedLion(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    generator = torch.Generator().manual_seed(engine.global_rank)
    for step in range(1, STEPS + 1):
        inputs = torch.randn(BATCH_SIZE, 10, generator=generator).to(engine.device)
        loss = nn.functional.cross_entropy(engine(inputs), inputs.argmax(dim=1))
        engine.backward(loss)
        engine.step()
        if engine.global_rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    return engine


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
