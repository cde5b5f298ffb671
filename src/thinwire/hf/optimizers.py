"""The trainers' optimizer: Lion, Muon or local SGD, as `optim_args` says, and the overlapped vote."""

import ast
import contextlib
import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from thinwire.errors import InputError, warn
from thinwire.hf.arguments import DEFAULTS
from thinwire.hf.mixin_base import TrainerMixin
from thinwire.optim import Lion, LocalSGD, Muon
from thinwire.optim.base import unwrap_optimizer
from thinwire.optim.voting.hidden import hidden_in_model

_VOTING = (
    "aggregate",
    "ties",
    "rounds",
    "compensate",
    "momentum_bits",
    "check_every",
    "max_skips",
    "kernel",
    "overlap",
)
_OPTIONS = {
    "lion": (*_VOTING, "max_grad_norm"),
    "muon": _VOTING,
    "local_sgd": (
        *("sync_interval", "warmup_steps", "outer_lr", "outer_momentum", "compress", "fragments", "delay"),
        *("clip_pseudo_grad", "norm_temperature", "skip_anomaly", "sign_consensus", "max_skips"),
    ),
}


def read_optim_args(args: TrainingArguments) -> tuple[str, dict[str, Any]]:
    """The optimizer's name, and its options."""
    options = _parse(args)
    if str(method := options.pop("optimizer", "lion")) not in _OPTIONS:
        raise InputError(f"optimizer in optim_args is one of {', '.join(_OPTIONS)}, not {method!r}")
    for name, value in options.items():
        if name not in _OPTIONS[method] or value == "":
            raise InputError(
                f"optim_args takes name=value for optimizer, and with {method} for "
                f"{', '.join(_OPTIONS[method])}, not {name}={value}"
            )
    return method, options


def _parse(args: TrainingArguments) -> dict[str, Any]:
    pairs = [pair.partition("=") for pair in (args.optim_args or "").replace(" ", "").split(",") if pair]
    options = {name: _value_of(text) for name, _, text in pairs}
    if not isinstance(options.get("overlap", False), bool):
        raise InputError(f"overlap in optim_args is True or False, not {options['overlap']!r}")
    return options


def _value_of(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def lion_settings(args: TrainingArguments) -> dict[str, Any]:
    """Of Lion or Muon. Left at AdamW's 0.999, the second beta becomes their own default."""
    method, options = read_optim_args(args)
    for name in ("optim", "adam_epsilon", "optim_target_modules"):
        if (value := getattr(args, name)) != DEFAULTS[name]:
            warn(f"{name}={getattr(value, 'value', value)} has no effect: the optimizer is {method.title()}")
    usual = 0.95 if method == "muon" else 0.99
    beta2 = usual if args.adam_beta2 == DEFAULTS["adam_beta2"] else args.adam_beta2
    options.pop("overlap", None)
    return {"lr": args.learning_rate, "betas": (args.adam_beta1, beta2), **options}


def _local_sgd_settings(options: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in options.items() if not name.startswith("outer_")}
    if "sync_interval" not in settings:
        raise InputError("optimizer=local_sgd needs sync_interval in optim_args too, such as 50")
    if len(settings) < len(options):
        momentum = options.get("outer_momentum", 0)
        outer = {"lr": options.get("outer_lr", 1.0), "momentum": momentum, "nesterov": bool(momentum)}
        settings.update(outer_optim_class=torch.optim.SGD, outer_optim_kwargs=outer)
    return settings


class OptimizerMixin(TrainerMixin):
    optimizer: Optimizer | None
    optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None
    _overlaps = _follows_optim_args = False

    @staticmethod
    def get_optimizer_cls_and_kwargs(
        args: TrainingArguments, model: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Under local SGD it is the inner one."""
        method = read_optim_args(args)[0]
        if method != "local_sgd":
            return Muon if method == "muon" else Lion, lion_settings(args)
        args = copy.copy(args)
        args.optim_args = None
        return Trainer.get_optimizer_cls_and_kwargs(args, model)  # type: ignore[no-any-return]

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        options, given = _parse(self.args), self.optimizer_cls_and_kwargs
        wraps = self.optimizer is None and options.get("optimizer") == "local_sgd"
        if self.optimizer is None:
            self._follows_optim_args = wraps or given is None
            settings = _local_sgd_settings(read_optim_args(self.args)[1]) if wraps else {}
            self.optimizer_cls_and_kwargs = self._completed(
                *(given or self.get_optimizer_cls_and_kwargs(self.args, self.model))
            )
            try:
                inner = super().create_optimizer(*args, **kwargs)
            finally:
                self.optimizer_cls_and_kwargs = given
            if wraps:
                self.optimizer = LocalSGD(inner, group=self.group, **settings)
        unused = [f"{name}={value}" for name, value in options.items() if name != "overlap"]
        if unused and not self._follows_optim_args:
            warn(f"{','.join(unused)} in optim_args has no effect: the trainer was given its optimizer")
        self._overlaps = options.get("overlap", False)
        if self._overlaps:
            self._check_overlap()
        assert self.optimizer is not None
        return self.optimizer

    def _completed(self, kind: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not (isinstance(kind, type) and issubclass(kind, Lion)):
            return kind, dict(options)
        if issubclass(kind, Muon):  # the Trainer's own groups have no names
            decayed, hidden = self.get_decay_parameter_names(self.model), set(hidden_in_model(self.model))
            trained = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
            parts = [[name for name in trained if (name in decayed) == decays] for decays in (True, False)]
            groups = [
                {
                    "params": [(name, trained[name]) for name in names],
                    "orthogonalize": [name for name in names if name in hidden],
                    "weight_decay": decay,
                }
                for names, decay in zip(parts, (self.args.weight_decay, 0.0), strict=True)
                if names
            ]
            options = {"params": groups, **options}
        return kind, {"group": self.group, **options}

    def _check_overlap(self) -> None:
        if not isinstance(unwrap_optimizer(self.optimizer), Lion):
            raise InputError("overlap=True is for the vote. Local SGD hides its transfers with delay=")
        if self.args.max_grad_norm or self.args.fp16:
            cause = "fp16's loss scaling: use bf16" if self.args.fp16 else "clipping: set max_grad_norm=0"
            raise InputError(
                f"overlap=True sends signs during the backward pass, so it cannot go with {cause}"
            )

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        lion: Any = unwrap_optimizer(self.optimizer)
        with (
            lion.overlap() if self._overlaps and self.accelerator.sync_gradients else contextlib.nullcontext()
        ):
            loss: Tensor = super().training_step(*args, **kwargs)
        return loss

    def _end_the_round(self) -> None:
        """Under local SGD, workers hold the same weights only after a sync."""
        optimizer = unwrap_optimizer(self.optimizer)
        if isinstance(optimizer, LocalSGD) and (self.group is None or self.group.is_member):
            optimizer.sync()
