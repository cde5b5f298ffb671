"""Builds a trainer's optimizer from `optim_args` and the table of methods, or checks one that was given."""

import ast
import copy
from collections.abc import Callable
from typing import Any, cast

from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from thinwire._utils.optimizers import parameters_of, unwrap_optimizer
from thinwire.elastic import ElasticGroup
from thinwire.errors import InputError, warn
from thinwire.hf.arguments import DEFAULTS
from thinwire.hf.private_api import overriding
from thinwire.optim import ReplicatedOptimizer, VotingOptimizer
from thinwire.optim.methods import (
    DEFAULT_VOTE,
    METHODS,
    GroupSettings,
    Method,
    method_of,
    methods_by_alias,
)

ClassAndKwargs = tuple[Any, dict[str, Any]]


def optimizer_cls_and_kwargs(args: TrainingArguments, model: Any = None) -> ClassAndKwargs:
    """What `Trainer.get_optimizer_cls_and_kwargs` returns. Under local SGD it is the inner optimizer."""
    method, options = _read_optim_args(args)
    if method.wrap is None:
        return method.optimizer, _keywords(args, method, options)
    args = copy.copy(args)
    args.optim_args = None
    return Trainer.get_optimizer_cls_and_kwargs(args, model)  # type: ignore[no-any-return]


def ddp_lion_cls_and_kwargs(args: TrainingArguments) -> ClassAndKwargs:
    """For a plain Trainer that runs Lion under DDP."""
    (voting, options), method = _read_optim_args(args), METHODS["lion"]
    names = {*options, *([] if voting is METHODS["vote"] else ["optimizer"])}
    if voting_only := sorted(names.difference(method.options)):
        raise InputError(f"--optim_args {voting_only[0]} is an option of the vote: add --async_grad")
    return method.optimizer, _keywords(args, voting, options)


class OptimizerFactory:
    """Builds a trainer's optimizer, and checks `optim_args` against one that the trainer was given.

    Attributes:
        overlaps: whether the last backward pass of a step should run inside `optimizer.overlap()`.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._follows_optim_args, self.overlaps = trainer, False, False

    def create(self, build: Callable[[], Optimizer]) -> Optimizer:
        """Sets `trainer.optimizer` if it is None, and returns it. `build` is `Trainer.create_optimizer`."""
        trainer, options = self._trainer, _parse(self._trainer.args)
        if not any(param.requires_grad for param in trainer.model.parameters()):
            raise InputError(
                "the model has no trainable parameter: all are frozen. Set requires_grad=True on some, or "
                "load an adapter with is_trainable=True"
            )
        self.overlaps = options.pop("overlap", False)
        if trainer.optimizer is None:
            trainer.optimizer = self._build(build, methods_by_alias().get(str(options.get("optimizer"))))
        if options and not self._follows_optim_args:
            unused = ",".join(f"{name}={value}" for name, value in options.items())
            warn(f"{unused} in optim_args has no effect: the trainer was given its optimizer")
        if self.overlaps:
            _check_overlap(trainer.args, trainer.optimizer)
        check_optimizer(trainer)
        return cast(Optimizer, trainer.optimizer)

    def _build(self, build: Callable[[], Optimizer], named: Method | None) -> Optimizer:
        trainer, given = self._trainer, self._trainer.optimizer_cls_and_kwargs
        wrap = named.wrap if named else None
        options = _read_optim_args(trainer.args)[1] if wrap else {}
        if wrap and not options.keys() & {"sync_interval", "bits"}:
            raise InputError(
                "optimizer=local_sgd needs sync_interval in optim_args too, such as 50, or else bits=auto"
            )
        self._follows_optim_args = wrap is not None or given is None
        kind, keywords = given or trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
        if isinstance(kind, type) and issubclass(kind, ReplicatedOptimizer):
            keywords = {"group": trainer.group, **keywords}
        if (method := method_of(kind) if given or not named else named) and method.group_settings:
            keywords = {"params": _named_groups(trainer, method.group_settings), **keywords}
        with overriding(trainer, optimizer_cls_and_kwargs=(kind, dict(keywords))):
            optimizer = build()
        return wrap(optimizer, group=trainer.group, **options) if wrap else optimizer


def elastic_group_of(optimizer: Optimizer | None, cls_and_kwargs: Any = None) -> ElasticGroup | None:
    """Takes an optimizer, or else the Trainer's `optimizer_cls_and_kwargs`."""
    inner, keywords = unwrap_optimizer(optimizer), cls_and_kwargs[1] if cls_and_kwargs else {}
    group = inner.group_argument if isinstance(inner, ReplicatedOptimizer) else keywords.get("group")
    return group if isinstance(group, ElasticGroup) else None


def check_optimizer(trainer: Any) -> None:
    """Refuses one under which the replicas would drift apart."""
    optimizer = unwrap_optimizer(trainer.optimizer)
    name, kind = type(trainer).__name__, type(optimizer).__name__
    if not isinstance(optimizer, ReplicatedOptimizer):
        raise InputError(
            f"{name} sends no gradients, so with {kind} the workers would never meet. "
            "Pass a thinwire.Lion, Muon, StreamingMuon, VotingOptimizer or LocalSGD, or no optimizer."
        )
    if trainer.balance and not isinstance(optimizer, VotingOptimizer):
        raise InputError(
            f"balance is for a vote, and not for {kind}. To wait for no slower worker, stream with bits=auto "
            "in an elastic run"
        )
    if elastic_group_of(optimizer) is not trainer.group:
        raise InputError(f"{name} and its {kind} have different groups: give both the same group=")
    if trainer.group is None and (members := optimizer.stats.members) != trainer.args.world_size:
        raise InputError(f"{kind}'s group has {members} of the {trainer.args.world_size} workers")
    held = set(parameters_of(optimizer))
    if missed := [key for key, p in trainer.model.named_parameters() if p.requires_grad and p not in held]:
        raise InputError(
            f"the optimizer misses {len(missed)} trainable parameters, such as {missed[0]}. If it was "
            f"built before the adapters were added, pass no optimizer and {name} builds it."
        )


def _check_overlap(args: TrainingArguments, optimizer: Optimizer) -> None:
    if not isinstance(unwrap_optimizer(optimizer), VotingOptimizer):
        raise InputError("overlap=True is for the vote. Streaming needs none, and local SGD has delay=")
    if args.max_grad_norm or args.fp16:
        cause = "fp16's loss scaling: use bf16" if args.fp16 else "clipping: set max_grad_norm=0"
        raise InputError(f"overlap=True sends signs during the backward pass, so it cannot go with {cause}")


def _read_optim_args(args: TrainingArguments) -> tuple[Method, dict[str, Any]]:
    options, methods = _parse(args), methods_by_alias()
    if str(alias := options.pop("optimizer", DEFAULT_VOTE)) not in methods:
        raise InputError(f"optimizer in optim_args is one of {', '.join(methods)}, not {alias!r}")
    method = methods[alias]
    known = [*method.options, *(["overlap"] if method.votes else [])]
    for name, value in options.items():
        if name not in known or value == "":
            raise InputError(
                f"optim_args takes name=value for optimizer, and with {alias} for {', '.join(known)}, "
                f"not {name}={value}"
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


def _keywords(args: TrainingArguments, method: Method, options: dict[str, Any]) -> dict[str, Any]:
    keywords = {**method.defaults, "lr": args.learning_rate}
    unused = ["optim", "adam_epsilon", "optim_target_modules"]
    if method.beta2 is None:
        unused += ["adam_beta1", "adam_beta2"]
    elif method.votes or any(getattr(args, name) != DEFAULTS[name] for name in ("adam_beta1", "adam_beta2")):
        is_default = args.adam_beta2 == DEFAULTS["adam_beta2"]
        keywords["betas"] = args.adam_beta1, method.beta2 if is_default else args.adam_beta2
    for name in unused:
        if (value := getattr(args, name)) != DEFAULTS[name]:
            title = (method.alias or method.name).title() if method.votes else method.optimizer.__name__
            warn(f"{name}={getattr(value, 'value', value)} has no effect: the optimizer is {title}")
    return keywords | {name: value for name, value in options.items() if name != "overlap"}


def _named_groups(trainer: Any, describe: GroupSettings) -> list[dict[str, Any]]:
    """As the Trainer's own parameter groups, which have no names."""
    model = trainer.model
    decayed = trainer.get_decay_parameter_names(model)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    parts = [[name for name in trained if (name in decayed) == decays] for decays in (True, False)]
    return [
        {"params": [(name, trained[name]) for name in names], **describe(model, names), "weight_decay": decay}
        for names, decay in zip(parts, (trainer.args.weight_decay, 0.0), strict=True)
        if names
    ]
