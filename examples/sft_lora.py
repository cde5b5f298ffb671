"""Fine-tunes a language model with LoRA through AsyncSFTTrainer. It needs the extra `hf`.

On one machine:

    torchrun --nproc-per-node 2 examples/sft_lora.py

Across machines, which may join and leave. The first prints the command for the others:

    thinwire run --listen 0.0.0.0:29501 examples/sft_lora.py --elastic

It downloads a model of 135M parameters. --model names another, by its hub name or its folder, and --data
names a JSON Lines file of `prompt` and `completion`, or of `messages`.
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

import thinwire
from thinwire.hf import AsyncSFTTrainer


def toy_data() -> Dataset:
    pairs = [(a, b) for a in range(20) for b in range(20)]
    rows = [{"prompt": f"Add {a} and {b}.", "completion": f" Aye, that be {a + b}!"} for a, b in pairs]
    return Dataset.from_list(rows)


def main() -> AsyncSFTTrainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", help="by default, sums answered by a pirate")
    parser.add_argument("--out", default="sft_lora")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--elastic", action="store_true", help="give it under `thinwire run`")
    args = parser.parse_args()

    data = Dataset.from_json(args.data) if args.data else toy_data()
    splits = data.train_test_split(test_size=0.1, seed=0)  # the seed gives every worker the same split
    has_gpu = torch.cuda.is_available()
    config = SFTConfig(
        args.out,
        optim_args="optimizer=streaming",  # or "optimizer=muon", which votes in every step
        learning_rate=args.lr,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=0.5,
        use_cpu=not has_gpu,
        bf16=has_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
    )
    trainer = AsyncSFTTrainer(
        model=args.model,
        args=config,
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        group=thinwire.ElasticGroup.from_env() if args.elastic else None,
    )
    trainer.train()
    trainer.save_model()  # every worker calls it, and the adapter is written once on each disk
    return trainer


if __name__ == "__main__":
    main()
