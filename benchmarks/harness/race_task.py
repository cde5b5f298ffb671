"""The race's task: the built-in GPT on the bytes of a text, with all workers' gradients from one pass.

The race has hundreds of runs, so a step must be cheap on a CPU. Every weight has a leading dimension with a
row for each worker, products are in bf16 as under autocast, and the blocks are compiled.
"""

import ctypes
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo.config
import torch._inductor.config
from torch import Tensor
from torch.nn.functional import embedding, layer_norm

from thinwire.train.gpt import VOCABULARY, ByteGPT

HOSTS, SEQUENCES, CONTEXT, HEAD_WIDTH = 4, 4, 64, 32  # a host's batch is a multiple of SEQUENCES
SIZES = {"full": (5, 128), "proxy": (2, 64)}  # layers and width
WEIGHT_DECAY, WARM_UP = 0.1, 0.1
BLOCKS, HELD_OUT_WINDOWS = 200, 1024
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
_MASK = torch.full((CONTEXT, CONTEXT), -1e4).triu(1)
# Odd polynomials that were fitted on [-3.5, 3.5]: the normal distribution, and the derivative of GELU.
_NORMAL = (0.39830015, -0.064845479, 0.008738736, -0.00076838044, 3.8362316e-05, -8.1139326e-07)
_GELU_SLOPE = (
    0.79613173,
    -0.26019768,
    0.054261828,
    -0.0070315276,
    0.00055494807,
    -2.4219093e-05,
    4.4433608e-07,
)

Weights = dict[str, Tensor]
"""By the names of ByteGPT's parameters. Each is [workers, ...]."""


def prepare_process() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch._dynamo.config.recompile_limit = 64
    torch._inductor.config.cpp.enable_floating_point_contract_flag = "fast"
    for option, value in ((M_TRIM_THRESHOLD, 2**30), (M_MMAP_THRESHOLD, 2**25), (M_ARENA_MAX, 1)):
        ctypes.CDLL(None).mallopt(option, value)  # or each step pays page faults for its tensors


def make_model(size: str, seed: int = 0) -> ByteGPT:
    torch.manual_seed(seed)
    layers, width = SIZES[size]
    return ByteGPT(layers, width, width // HEAD_WIDTH, CONTEXT)


def replicate(model: ByteGPT, workers: int) -> Weights:
    return {
        name: torch.stack([param.detach()] * workers).requires_grad_()
        for name, param in model.named_parameters()
    }


def decay_groups(named: Iterable[tuple[str, Tensor]]) -> list[dict]:
    """Matrices decay, and the norms' vectors do not."""
    groups = [{"params": [], "weight_decay": decay} for decay in (WEIGHT_DECAY, 0.0)]
    for name, param in named:
        groups[is_vector(name)]["params"].append((name, param))
    return groups


def is_vector(name: str) -> bool:
    return "norm." in name or "mlp.0." in name


def rate_share(step: int, steps: int) -> float:
    """The rate warms up, and then falls linearly to zero. `step` counts from 0."""
    done = (step + 0.5) / steps
    return min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


class Text:
    """The bytes of a file, cut into 200 blocks, of which every twentieth is held out."""

    def __init__(self, path: Path) -> None:
        data = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        if len(data) < (least := 20 * HELD_OUT_WINDOWS * (CONTEXT + 1) + BLOCKS * (CONTEXT + 1)):
            raise ValueError(f"{path} has {len(data):,} bytes, and the race needs {least:,}")
        length = len(data) // BLOCKS // (CONTEXT + 1) * (CONTEXT + 1)
        blocks, is_held_out = data[: BLOCKS * length].view(BLOCKS, -1), torch.arange(BLOCKS) % 20 == 7
        self._windows = blocks[~is_held_out].flatten().unfold(0, CONTEXT + 1, 1)
        held_out = blocks[is_held_out].view(-1, CONTEXT + 1)
        self.held_out = held_out[:: len(held_out) // HELD_OUT_WINDOWS][:HELD_OUT_WINDOWS].long()

    def batches(self, steps: int, batch: int, seed: int) -> Iterable[Tensor]:
        """Each is [batch, HOSTS, SEQUENCES, CONTEXT + 1]. A seed's windows are the same at any batch."""
        generator = torch.Generator().manual_seed(seed)
        for starts in torch.randint(
            len(self._windows), (steps, batch, HOSTS, SEQUENCES), generator=generator
        ):
            yield self._windows[starts].long()

    def held_out_loss(self, weights: Weights) -> float:
        """Of the first worker's weights. Gradients stay on, so that nothing is compiled again."""
        first = {name: weight.detach()[:1].clone().requires_grad_() for name, weight in weights.items()}
        parts = self.held_out.view(-1, 1, HOSTS * SEQUENCES, CONTEXT + 1)
        return sum(losses(first, part).item() for part in parts) / len(parts)


def set_gradients(weights: Weights, windows: Tensor) -> None:
    """Each worker's mean gradient, clipped to a norm of 1. One worker alone takes all hosts' windows."""
    workers = len(weights["head.weight"])
    for weight in weights.values():
        weight.grad = None
    for part in windows:
        (losses(weights, part.view(workers, -1, CONTEXT + 1)).sum() / len(windows)).backward()
    rows = [weight.grad.view(workers, -1) for weight in weights.values()]
    norms = torch.stack([torch.linalg.vector_norm(row, dim=1) for row in rows]).norm(dim=0)
    if norms.max() > 1:
        torch._foreach_div_(rows, [norms.clamp(min=1)[:, None]] * len(rows))


def losses(weights: Weights, windows: Tensor) -> Tensor:
    """ByteGPT's loss for each worker, on windows of [workers, sequences, CONTEXT + 1]."""
    tokens, positions, *blocks, gain, bias, head = weights.values()
    rows = windows[..., :-1] + VOCABULARY * torch.arange(len(windows))[:, None, None]
    x = (embedding(rows, tokens.flatten(0, 1)) + positions[:, None]).flatten(1, 2).clone()
    for start in range(0, len(blocks), 8):
        x = _block(x, *blocks[start : start + 8])
    return _head(x, gain, bias, head, windows[..., 1:].flatten(1))


def _normed(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:]) * gain[:, None] + bias[:, None]


class _Product(torch.autograd.Function):
    """x @ weight.mT. Autograd's own gradient of the weight is transposed, and slow to copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return x @ weight.mT

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = context.saved_tensors
        return grad @ weight, grad.mT @ x


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return _Product.apply(x.bfloat16(), weight.bfloat16())


def _sigmoidal(x: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    near, total = x.clamp(-3.5, 3.5), 0.0
    for coefficient in reversed(coefficients):
        total = total * (near * near) + coefficient
    return 0.5 + near * total


class _Gelu(torch.autograd.Function):
    """By polynomials, whose error is below bf16's: erf and exp take a fifth of a step."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return x * _sigmoidal(x, _NORMAL)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return grad * _sigmoidal(*context.saved_tensors, _GELU_SLOPE)


class _Softmax(torch.autograd.Function):
    """With exp(x) as exp(x / 256) squared eight times, for the same reason."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        small = (x - x.amax(-1, keepdim=True)).clamp(min=-30) / 256
        powers = 1 + small * (1 + small / 2)
        for _ in range(8):
            powers = powers * powers
        context.save_for_backward(shares := (powers * powers.sum(-1, keepdim=True).reciprocal()).bfloat16())
        return shares

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        shares, grad = context.saved_tensors[0].float(), grad.float()
        return shares * (grad - (shares * grad).sum(-1, keepdim=True))


@torch.compile(dynamic=False)
def _block(x: Tensor, *weights: Tensor) -> Tensor:  # [workers, tokens, width]
    gain, bias, qkv, out, mlp_gain, mlp_bias, up, down = weights
    heads = x.shape[-1] // HEAD_WIDTH
    projected = _linear(_normed(x, gain, bias), qkv)
    q, k, v = (
        part.reshape(-1, CONTEXT, heads, HEAD_WIDTH).transpose(1, 2) for part in projected.chunk(3, -1)
    )
    scores = _Product.apply(q, k).float() * HEAD_WIDTH**-0.5 + _MASK
    x = x + _linear((_Softmax.apply(scores) @ v).transpose(1, 2).reshape(x.shape), out)
    return x + _linear(_Gelu.apply(_linear(_normed(x, mlp_gain, mlp_bias), up).float()), down)


@torch.compile(dynamic=False)
def _head(x: Tensor, gain: Tensor, bias: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    logits = _linear(_normed(x, gain, bias), head).float()
    is_target = targets[..., None] == torch.arange(VOCABULARY)
    return (logits.logsumexp(-1) - (logits * is_target).sum(-1)).mean(1)
