"""The race's published entrants. Each gets the interval, or the k, that fills the budget.

Their authors' code is read from checkouts in one folder, which `use_checkouts` names. Their bits are
calculated, and in their favour: payload alone, indices at their entropy, and no charge for scales or tables.
"""

import importlib.util
import math
import threading
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from harness.race_methods import ALL_GATHER, ALL_REDUCE, Inner, Method, Threaded, Trial, set_rate
from harness.race_task import HOSTS, WEIGHT_DECAY, Weights, is_vector

SOURCES = {
    "bloc97/DeMo": "demo.py",
    "tplr-ai/CCLoco": "src/tplr/ccloco.py",  # SparseLoCo, under its first name
    "facebookresearch/MuLoCo": "torchtitan/torchtitan/components/quantized_outer_sgd.py",
}
SIDE = 64  # of the square chunks in which DeMo and SparseLoCo choose
_checkouts = Path()


def use_checkouts(folder: Path) -> None:
    global _checkouts
    _checkouts = folder


@cache
def authors_code(repository: str) -> ModuleType:
    path = _checkouts / repository.partition("/")[2] / SOURCES[repository]
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: clone https://github.com/{repository} into {_checkouts}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def top_k_bits(length: int, k: int, value_bits: int) -> float:
    k = min(k, length)
    return math.log2(math.comb(length, k)) + k * value_bits


def as_chunks(matrix: Tensor) -> Tensor:
    """A view of [chunk's row, chunk's column, SIDE, SIDE]."""
    return matrix.view(-1, SIDE, matrix.shape[1] // SIDE, SIDE).transpose(1, 2)


def round_to_e3m0(x: Tensor) -> Tensor:
    """Four bits: a sign, and zero or one of seven powers of two, of which the first is each row's largest."""
    top = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    shares = x.abs() / top
    nearest = (shares / 1.5).log2().ceil().clamp(-6, 0).exp2()
    return torch.where(shares > 2**-7, nearest, 0) * top * x.sign()


class Meeting:
    """An all-gather between threads."""

    def __init__(self) -> None:
        self._barrier, self._posted = threading.Barrier(HOSTS, timeout=120), [None] * HOSTS

    def gather(self, rank: int, item: object) -> list:
        self._posted[rank] = item
        self._barrier.wait()
        posted = list(self._posted)
        self._barrier.wait()
        return posted


class DiLoCo(Method):
    """Local steps, and a Nesterov outer step on anchors that all workers share."""

    def __init__(self, trial: Trial, value_bits: int) -> None:
        super().__init__(trial)
        self.inner = Inner(self.weights, trial.settings["betas"], trial.settings.get("muon_momentum"))
        self.anchors = {name: weight.detach()[0].clone() for name, weight in self.weights.items()}
        self.interval = max(1, round(ALL_REDUCE * value_bits / trial.bits))
        self._value_bits = value_bits
        self._momenta = {name: torch.zeros_like(anchor) for name, anchor in self.anchors.items()}

    def outer_step(self, name: str, mean: Tensor) -> None:
        lr, beta = self.trial.settings["outer"]
        self.anchors[name].sub_(mean + beta * self._momenta[name].mul_(beta).add_(mean), alpha=lr)
        self.sent += ALL_REDUCE * self._value_bits * mean.numel()

    def finish(self) -> Weights:
        return {name: anchor[None] for name, anchor in self.anchors.items()}


class MuLoCo(DiLoCo):
    """arXiv 2505.23725, by its formulas and with its authors' quantiser, before and after the mean."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial, bits := trial.settings["value_bits"])
        self._quantiser = authors_code("facebookresearch/MuLoCo").QuantizationCompressor(2**bits, 6)
        self._errors = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}

    def step(self, number: int, lr: float) -> None:
        self.inner.step(lr)
        if (self.trial.steps - number) % self.interval:
            return
        for name, weight in self.weights.items():
            errors = self._errors[name].mul_(0.9).add_(self.anchors[name] - weight)
            sent = torch.stack([self._rounded(error) for error in errors])
            errors.sub_(sent)
            self.outer_step(name, self._rounded(sent.mean(0)))
            weight.copy_(self.anchors[name])

    def _rounded(self, x: Tensor) -> Tensor:
        return self._quantiser._dequantize(*self._quantiser._quantize(x))


class StreamingDiLoCo(DiLoCo):
    """arXiv 2501.18512, by its formulas. A fragment is a block or the rest, and lands a step late."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial, value_bits=4)
        blocks = {name: int(name.split(".")[1]) + 1 if "blocks" in name else 0 for name in self.weights}
        count = max(blocks.values()) + 1
        self._offsets = {name: block * self.interval // count for name, block in blocks.items()}
        self._landing: list[str] = []

    def step(self, number: int, lr: float) -> None:
        self.inner.step(lr)
        for name in self._landing:
            self.weights[name].lerp_(self.anchors[name], 1 - self.trial.settings["kept"])
        left = self.trial.steps - number
        self._landing = [
            name for name, offset in self._offsets.items() if left % self.interval == offset or not left
        ]
        for name in self._landing:
            moves = round_to_e3m0(self.anchors[name] - self.weights[name])
            self.outer_step(name, round_to_e3m0(moves.mean(0)))


class SparseLoCo(Threaded):
    """arXiv 2508.15706: its authors' outer optimizer, with 2-bit values, around AdamW."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self._inner, meeting = Inner(self.weights, trial.settings["betas"]), Meeting()
        self._anchors = [self._chunked(rank) for rank in range(HOSTS)]
        k = trial.settings["k"]
        self._bits = ALL_GATHER * sum(len(a) * top_k_bits(a.shape[1], k, 2) for a in self._anchors[0])
        self._interval = max(1, round(self._bits / self.parameters / trial.bits))
        options = {"top_k": k, "error_decay": trial.settings["error_decay"], "quantization_bins": 4}
        make = partial(authors_code("tplr-ai/CCLoco").CCLoco, lr=trial.settings["outer_lr"], **options)
        self._outer = [
            make([anchor.requires_grad_() for anchor in own], use_quantization=True) for own in self._anchors
        ]
        for rank, outer in enumerate(self._outer):
            outer._all_gather_tensor = partial(meeting.gather, rank)

    def step(self, number: int, lr: float) -> None:
        self._inner.step(lr)
        if (self.trial.steps - number) % self._interval == 0:
            self.on_all(self._sync)
            self.sent += self._bits

    def _parts(self, rank: int) -> tuple[list[Tensor], list[Tensor]]:
        own = {name: weight.detach()[rank] for name, weight in self.weights.items()}
        return [as_chunks(w) for w in own.values() if w.dim() == 2], [w for w in own.values() if w.dim() == 1]

    def _chunked(self, rank: int) -> list[Tensor]:
        """Copies with a row for each chunk, as the optimizer chooses within rows. The vectors are one."""
        matrices, vectors = self._parts(rank)
        return [matrix.reshape(-1, SIDE**2).clone() for matrix in matrices] + [torch.cat(vectors)[None]]

    def _sync(self, rank: int) -> None:
        for anchor, own in zip(anchors := self._anchors[rank], self._chunked(rank), strict=True):
            anchor.grad = anchor - own
        self._outer[rank].step()
        matrices, vectors = self._parts(rank)
        for own, anchor in zip(
            matrices + vectors, [*anchors[:-1], *anchors[-1].view(len(vectors), -1)], strict=True
        ):
            own.copy_(anchor.view(own.shape))


class DeMo(Threaded):
    """arXiv 2411.19870: its authors' optimizer. Its values are counted as 16 bits.

    It treats each chunk by itself, so for speed it gets all chunks as one matrix, and all vectors as one.
    """

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        matrix, vector = self._joined(0, self.weights)

        def bits(k: int) -> float:
            squares, rows = matrix.numel() // SIDE**2, vector.numel() // SIDE
            return ALL_GATHER * (squares * top_k_bits(SIDE**2, k, 16) + rows * top_k_bits(SIDE, k, 16))

        k = next(k for k in range(1, SIDE**2) if bits(k) >= 0.97 * trial.bits * self.parameters)
        self._bits, meeting = bits(k), Meeting()
        make = partial(
            authors_code("bloc97/DeMo").DeMo, compression_decay=trial.settings["decay"], compression_topk=k
        )
        # The optimizer's own weight decay would reach the vectors too. So it steps these, from zero.
        self._moves = [
            [torch.zeros_like(x, requires_grad=True) for x in (matrix, vector)] for _ in range(HOSTS)
        ]
        self._optimizers = [make(moves) for moves in self._moves]
        for rank, optimizer in enumerate(self._optimizers):
            optimizer._demo_all_gather = lambda *own, rank=rank: zip(*meeting.gather(rank, own), strict=True)

    def step(self, number: int, lr: float) -> None:
        grads = {name: weight.grad for name, weight in self.weights.items()}

        def work(rank: int) -> None:
            for move, grad in zip(self._moves[rank], self._joined(rank, grads), strict=True):
                move.zero_().grad = grad
            set_rate(self._optimizers[rank], lr)
            self._optimizers[rank].step()
            matrix, vector = self._moves[rank]
            for name, weight in self.weights.items():
                if is_vector(name):
                    weight[rank] += vector[: weight.shape[1]]
                    vector = vector[weight.shape[1] :]
                else:
                    own = as_chunks(weight[rank].mul_(1 - lr * WEIGHT_DECAY))
                    own += matrix[: own.numel() // SIDE].view(own.shape)
                    matrix = matrix[own.numel() // SIDE :]

        self.on_all(work)
        self.sent += self._bits

    @staticmethod
    def _joined(rank: int, tensors: Weights) -> tuple[Tensor, Tensor]:
        own = [tensor.detach()[rank] for tensor in tensors.values()]
        matrices = [as_chunks(tensor).reshape(-1, SIDE) for tensor in own if tensor.dim() == 2]
        return torch.cat(matrices), torch.cat([tensor for tensor in own if tensor.dim() == 1])
