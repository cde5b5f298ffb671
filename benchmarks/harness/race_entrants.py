"""The race's entrants, the settings that each tries, and how one trial runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from harness.race_methods import (
    ALL_REDUCE,
    DataParallel,
    Method,
    PowerSGD,
    Product,
    Trial,
    make_streaming,
    make_vote,
)
from harness.race_peers import DeMo, MuLoCo, SparseLoCo, StreamingDiLoCo
from harness.race_task import Text, rate_share, set_gradients
from thinwire.errors import NonFiniteError

BUDGETS = (0.2, 0.04, 2.0)
Settings = dict[str, Any]


@dataclass(frozen=True)
class Entrant:
    """Tuning starts from `lr` and `settings`, and tries each of `changes` on top of the best so far."""

    method: Callable[[Trial], Method]
    lr: float
    settings: Settings = field(default_factory=dict)
    changes: tuple[Settings, ...] = ()
    has_budget: bool = True
    orthogonalizes: bool = False


ADAMW, MUON, POWER_SGD, OURS, VOTE = (
    "AdamW, DDP",
    "Muon, DDP",
    "AdamW, PowerSGD",
    "StreamingMuon",
    "Muon vote",
)
_BETAS = tuple({"betas": betas} for betas in ((0.9, 0.99), (0.8, 0.99), (0.95, 0.99), (0.7, 0.99)))
_OUTER = ({"outer": (1.0, 0.3)}, {"outer": (0.7, 0.8)})  # the rate and the momentum
ENTRANTS = {
    ADAMW: Entrant(DataParallel, 8e-3, {"betas": (0.9, 0.95)}, _BETAS, has_budget=False),
    MUON: Entrant(
        DataParallel,
        16e-3,
        {"betas": (0.9, 0.95), "muon_momentum": 0.9},
        ({"muon_momentum": 0.95}, {"muon_momentum": 0.8}, _BETAS[0], {"betas": (0.8, 0.95)}),
        has_budget=False,
        orthogonalizes=True,
    ),
    POWER_SGD: Entrant(PowerSGD, 8e-3, {"betas": (0.9, 0.95), "rank": 4}, _BETAS, has_budget=False),
    OURS: Entrant(partial(Product, make_streaming), 16e-3, orthogonalizes=True),
    VOTE: Entrant(
        partial(Product, make_vote),
        16e-3,
        {"betas": (0.7, 0.9)},
        tuple({"betas": betas} for betas in ((0.9, 0.95), (0.7, 0.7), (0.5, 0.8), (0.3, 0.6))),
        orthogonalizes=True,
    ),
    "MuLoCo": Entrant(
        MuLoCo,
        16e-3,
        {"betas": (0.9, 0.99), "muon_momentum": 0.9, "outer": (0.9, 0.6), "value_bits": 2},
        ({"value_bits": 4}, *_OUTER, {"betas": (0.8, 0.99), "muon_momentum": 0.8}),
        orthogonalizes=True,
    ),
    "SparseLoCo": Entrant(
        SparseLoCo,
        8e-3,
        {"betas": (0.8, 0.99), "k": 256, "error_decay": 0.95, "outer_lr": 1.0},
        ({"k": 128}, {"k": 1024}, {"outer_lr": 0.6}, _BETAS[0]),
    ),
    "DeMo": Entrant(
        DeMo, 4e-3, {"decay": 0.999}, tuple({"decay": decay} for decay in (0.99, 0.97, 0.9, 0.8))
    ),
    "Streaming DiLoCo": Entrant(
        StreamingDiLoCo,
        8e-3,
        {"betas": (0.8, 0.99), "outer": (0.9, 0.6), "kept": 0.5},
        ({"kept": 0.0}, *_OUTER, _BETAS[0]),
    ),
}


def vote_batch(bits: float) -> int:
    """The accumulation that brings a vote, with its headers, within the budget."""
    return math.ceil(1.05 * ALL_REDUCE / bits)


def run_trial(trial: Trial, text: Text) -> dict[str, float]:
    """The held-out loss, and the bits of payload for each parameter and 1,024 tokens."""
    method = ENTRANTS[trial.entrant].method(trial)
    try:
        for step, windows in enumerate(text.batches(trial.steps, trial.batch, trial.seed)):
            set_gradients(method.weights, windows)
            with torch.no_grad():
                method.step(step + 1, trial.lr * rate_share(step, trial.steps))
        loss = text.held_out_loss(method.finish())
    except NonFiniteError:
        loss = math.inf
    sent = method.sent / method.parameters / (trial.steps * trial.batch)
    return {"loss": math.inf if math.isnan(loss) else loss, "sent": sent}
