"""A training step as the cost model sees it."""

from dataclasses import dataclass, field

from torch import nn

from thinwire.optim.hidden import hidden_in_model


@dataclass(frozen=True)
class TensorSplit:
    """Tensor parallelism among some number of ranks, for one rank's batch under data parallelism."""

    parameters: int = 0
    messages: tuple[int, ...] = ()  # the bytes of each all-reduce in a step
    compute_share: float = 0.0


@dataclass(frozen=True)
class Workload:
    """One rank's step under plain data parallelism. Sizes are in bytes, and times in seconds.

    Attributes:
        blocks: the parameters of each part that sharding gathers by itself.
        trained_share: of the parameters.
        hidden_share: of the trained parameters, those in hidden matrices.
        state_size: the optimizer's, for each trained parameter.
        activations: all that is kept for the backward pass.
        block_activations: the part of it that checkpointing frees.
        passes: in a step. `forward`, `backward` and `activations` are of one.
        direction: the time of arithmetic such as Muon's, which shards divide among them.
    """

    parameters: int
    blocks: tuple[int, ...]
    tensors: int
    trained_share: float = 1.0
    weight_size: float = 4.0
    state_size: float = 8.0
    forward: float = 0.0
    backward: float = 0.0
    optimizer: float = 0.0
    activations: float = 0.0
    block_activations: float = 0.0
    splits: dict[int, TensorSplit] = field(default_factory=dict)
    hidden_share: float = 0.0
    passes: int = 1
    direction: float = 0.0

    @classmethod
    def of_model(cls, model: nn.Module, blocks: list[nn.Module]) -> "Workload":
        """What can be told without running it. The optimizer is taken to be AdamW."""
        params = list(model.parameters())
        count = max(1, sum(param.numel() for param in params))
        size = sum(param.nbytes for param in params) / count
        trained = sum(param.numel() for param in params if param.requires_grad) / count
        sizes = tuple(sum(param.numel() for param in block.parameters()) for block in blocks)
        matrices = map(model.get_parameter, hidden_in_model(model))
        hidden = sum(param.numel() for param in matrices if param.requires_grad) / (trained * count or 1)
        return cls(count, sizes, len(params), trained, size, 2 * size, hidden_share=hidden)
