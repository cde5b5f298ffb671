import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import thinwire
from tests.docs.blocks import example
from tests.support.convnet import ConvNet, batch
from tests.support.ranks import raw_bytes


def on_the_changed_loop(rank, diff):
    model, counts = ConvNet(rank), []
    model.register_forward_hook(lambda *_: counts.append(dist.group.WORLD._get_sequence_number_for_group()))
    names = {"torch": torch, "thinwire": thinwire, "model": model, "steps": 8}
    names["loader"] = DataLoader(TensorDataset(*batch(0, size=64)), 4)
    exec("\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-")), names)
    assert names["optimizer"].steps == 4
    # After the first step, each takes one collective: the vote.
    assert torch.tensor(counts[2:]).diff().tolist() == [0, 1, 0, 1, 0]
    return list(map(raw_bytes, model.parameters()))


@example("how-to/accelerate.md", "Use Accelerate", "diff")
def test_the_changed_loop_sends_only_votes(pair, block):
    first, second = pair(on_the_changed_loop, block.text)
    assert first == second != list(map(raw_bytes, ConvNet().parameters()))
