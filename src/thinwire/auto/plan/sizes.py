"""What a model costs to train, from its configuration or from a count of parameters. No weight is read."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from thinwire.auto.cost.workload import Workload
from thinwire.data.tables.records import missing_extra
from thinwire.optim.hidden import hidden_in_model, layers_of, matrices_in
from thinwire.optim.newton_schulz import matrix_shape
from thinwire.sharding.blocks import find_blocks
from thinwire.train.gpt import VOCABULARY

_HIDDEN_SHARE = 0.95  # of a model that is known only by its size
_ITERATIONS = 5  # of Newton-Schulz
# For each value that enters or leaves a matrix. Norms, gates and casts keep the rest.
_VALUES_KEPT = 1.5
_LOGIT_BYTES = 12  # the loss's backward pass holds three fp32 values for each logit
_COUNTS_OF_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")

Matrices = list[tuple[int, int, int]]
"""How many there are of each shape, then their rows and columns."""


@dataclass(frozen=True)
class ModelSize:
    """Counts are of values, unless the name says otherwise.

    Attributes:
        name: on the hub, or a folder. None if only the size is known.
        trained: the parameters that get gradients, as the cost model sees them.
        frozen, quantizable: under LoRA, the base's parameters, and those of them that can have 4 bits.
        multiplied: the parameters that each token is multiplied by.
        through_matrices: what enters and leaves the blocks' matrices, for each token.
        orthogonalizing: the operations that Muon's direction takes in a step.
    """

    name: str | None
    trained: Workload
    layers: int
    width: int
    vocabulary: int
    multiplied: float
    through_matrices: float
    orthogonalizing: float
    positions: int | None = None
    lora_rank: int | None = None
    frozen: int = 0
    quantizable: int = 0

    def forward_operations(self, context: int) -> float:
        """For each token. Causal attention looks at half of the context, on average."""
        return 2 * self.multiplied + 2 * self.layers * self.width * context

    def operations(self, context: int) -> float:
        """Of both passes, for each token. A frozen matrix needs no gradient of its own."""
        return 3 * self.forward_operations(context) - 2 * self.multiplied * bool(self.frozen)

    def activation_bytes(self, value_bytes: float) -> float:
        """For each token."""
        return _VALUES_KEPT * self.through_matrices * value_bytes + _LOGIT_BYTES * self.vocabulary

    def share_kept_by_checkpoints(self, value_bytes: float) -> float:
        """Of the activations: each block's input, all of one block, and the logits."""
        blocks = _VALUES_KEPT * self.through_matrices / self.layers + self.layers * self.width
        kept = blocks * value_bytes + _LOGIT_BYTES * self.vocabulary
        return min(1.0, kept / self.activation_bytes(value_bytes))


def size_of_count(parameters: int, lora_rank: int | None = None) -> ModelSize:
    """A transformer of the usual shape, which is about 128 times as wide as it is deep."""
    layers = max(1, round((parameters / 12 / 128**2) ** (1 / 3)))
    exact = math.sqrt(parameters / 12 / layers)
    unit = 64 if exact >= 512 else 8
    width = unit * max(1, round(exact / unit))
    blocks = (int(_HIDDEN_SHARE * parameters / layers),) * layers
    matrices = [(layers, 3 * width, width), (layers, width, width), (2 * layers, 4 * width, width)]
    size = ModelSize(
        name=None,
        trained=Workload(parameters, blocks, 12 * layers, hidden_share=_HIDDEN_SHARE),
        layers=layers,
        width=width,
        vocabulary=max(VOCABULARY, int((1 - _HIDDEN_SHARE) * parameters / width)),
        multiplied=parameters,
        through_matrices=16 * layers * width,
        orthogonalizing=_orthogonalizing(matrices),
    )
    # Two matrices each, for the queries and the values.
    return _with_adapters(size, lora_rank, [(4 * layers, lora_rank, width)]) if lora_rank else size


def size_of_model(name: str, lora_rank: int | None = None) -> ModelSize:
    """The model is built on the meta device."""
    try:
        from transformers import AutoModelForCausalLM

        from thinwire.train import pretrained
    except ImportError as error:
        raise missing_extra("--model") from error
    config = pretrained.load_config(name)
    with pretrained.loading("architecture of", name), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    blocks, matrices = find_blocks(model, None), _hidden_matrices(model)
    used = {name: _share_of_tokens(name, config.get_text_config()) for name in matrices}
    vocabulary, width = model.get_input_embeddings().weight.shape
    size = ModelSize(
        name=name,
        trained=replace(Workload.of_model(model, blocks), trained_share=1.0),
        layers=len(blocks) or 1,
        width=width,
        vocabulary=vocabulary,
        multiplied=vocabulary * width + sum(used[n] * math.prod(shape) for n, shape in matrices.items()),
        through_matrices=sum(used[n] * count * sum(sides) for n, (count, *sides) in matrices.items()),
        orthogonalizing=_orthogonalizing(list(matrices.values())),
        positions=pretrained.max_positions(config),
    )
    if not lora_rank:
        return size
    try:
        from peft import get_peft_model

        from thinwire.train.adapters import lora_config
    except ImportError as error:
        raise missing_extra("--lora") from error
    with pretrained.loading("adapters for", name), torch.device("meta"):
        adapted = get_peft_model(model, lora_config(model, r=lora_rank))
    adapters = [(1, len(p), p.numel() // len(p)) for p in adapted.parameters() if p.requires_grad]
    return _with_adapters(size, lora_rank, adapters)


def _with_adapters(base: ModelSize, rank: int, adapters: Matrices) -> ModelSize:
    tensors, whole = sum(count for count, _, _ in adapters), base.trained
    return replace(
        base,
        trained=Workload(sum(map(math.prod, adapters)), (), tensors, hidden_share=1.0),
        orthogonalizing=_orthogonalizing(adapters),
        lora_rank=rank,
        frozen=whole.parameters,
        quantizable=int(whole.parameters * whole.hidden_share),
    )


def _hidden_matrices(model: nn.Module) -> dict[str, tuple[int, int, int]]:
    layers, found = layers_of(model.modules()), {}
    for name in hidden_in_model(model):
        param = model.get_parameter(name)
        rows, columns = matrix_shape(param.shape, count := matrices_in(param, layers.get(param)))
        found[name] = count, rows, columns
    return found


def _share_of_tokens(parameter: str, config: Any) -> float:
    """Those that pass through it, which is all unless it belongs to the routed experts."""
    experts = next(filter(None, (getattr(config, name, None) for name in _COUNTS_OF_EXPERTS)), None)
    chosen = getattr(config, "num_experts_per_tok", None)
    is_routed = "experts" in parameter.split(".") and isinstance(experts, int) and isinstance(chosen, int)
    return chosen / experts if is_routed else 1.0  # type: ignore[operator]


def _orthogonalizing(matrices: Matrices) -> float:
    """Each iteration has two products of the matrix's size, and one of its Gram matrix with itself.

    It is an upper bound, since `orthogonalize` saves some of that work.
    """
    return _ITERATIONS * sum(
        n * min(sides) ** 2 * (4 * max(sides) + 2 * min(sides)) for n, *sides in matrices
    )
