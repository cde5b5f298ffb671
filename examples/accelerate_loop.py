"""An ordinary Accelerate loop that sends signs and no gradients. Only the import and the optimizer differ.

    pip install accelerate
    torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py

It learns to tell which of ten numbers is the largest, so it needs no download.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import thinwire
from thinwire.accelerate import Accelerator  # in place of: from accelerate import Accelerator

EPOCHS = 3


def make_data(rows: int, seed: int) -> TensorDataset:
    inputs = torch.randn(rows, 10, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.argmax(dim=1))


def main() -> nn.Module:
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = thinwire.Lion(model.parameters(), lr=5e-3, weight_decay=0.1)
    loader = DataLoader(make_data(4096, seed=0), batch_size=32, shuffle=True)
    test_loader = DataLoader(make_data(1000, seed=1), batch_size=128)
    # Accelerate steps a scheduler once for each worker, so count the steps as if there were one.
    steps = EPOCHS * len(loader) // accelerator.gradient_accumulation_steps
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    model, optimizer, loader, test_loader, scheduler = accelerator.prepare(
        model, optimizer, loader, test_loader, scheduler
    )

    for epoch in range(1, EPOCHS + 1):
        for inputs, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

        with torch.no_grad():
            hits = [accelerator.gather_for_metrics(model(x).argmax(dim=1) == y) for x, y in test_loader]
        accuracy = torch.cat(hits).float().mean()
        accelerator.print(f"epoch {epoch}: accuracy {accuracy:.1%}, {optimizer.stats.bytes_sent} bytes sent")

    accelerator.end_training()
    return model


if __name__ == "__main__":
    main()
