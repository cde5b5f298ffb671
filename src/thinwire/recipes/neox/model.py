"""A GPT-NeoX that no worker ever holds whole, with all but three biases of each block frozen."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from thinwire._utils.hashing import hash_json
from thinwire.comm.shards import local
from thinwire.recipes.neox.inputs import Inputs
from thinwire.sharding import shard

TRAINED = ("attention.query_key_value.bias", "attention.dense.bias", "mlp.dense_h_to_4h.bias")


def load_sharded(inputs: Inputs, compute_dtype: torch.dtype, *, checkpoint_activations: bool) -> nn.Module:
    """Shards keep the checkpoint's dtype, so frozen weights are exported bit for bit."""
    with torch.device("meta"):
        model: nn.Module = AutoModelForCausalLM.from_config(inputs.config, dtype=inputs.stored_dtype)
    for name, param in model.named_parameters():
        param.requires_grad_(name.endswith(TRAINED))
    return shard(
        model,
        compute_dtype=compute_dtype,
        checkpoint_activations=checkpoint_activations,
        pretrained=inputs.source,
    )


def trained_part(model: nn.Module) -> nn.Module:
    """The same biases under a module of their own. Saving only that keeps a checkpoint to megabytes."""
    named = model.named_parameters()
    return nn.ParameterDict({name.replace(".", "-"): param for name, param in named if param.requires_grad})


def fingerprint(model: nn.Module) -> int:
    """Tells one checkpoint from another. Sums of integers are the same however the weights are sharded."""
    sums = torch.stack([_sum_of_bits(local(param).detach()) for param in model.parameters()])
    dist.all_reduce(sums)
    return hash_json(sums.tolist())


def _sum_of_bits(part: Tensor) -> Tensor:
    words = part.flatten().view(torch.int32 if part.dtype == torch.float32 else torch.int16)
    return torch.stack([piece.sum() for piece in words.split(2**22)]).sum()  # a sum first widens its input


def token_losses(model: nn.Module, windows: Tensor) -> Tensor:
    """In fp32, for each token of the windows but the first."""
    logits = model(input_ids=windows[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction="none"
    )
