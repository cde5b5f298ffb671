"""`auto_accelerate`: checks what it is given, gets a strategy, and applies it."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire._utils import console
from thinwire.auto.apply import precision
from thinwire.auto.apply.api import Result, apply
from thinwire.auto.apply.process_groups import ProcessGroups
from thinwire.auto.apply.resolve import resolve
from thinwire.auto.batches import Batches, to_device
from thinwire.auto.search.candidates import SearchSpace
from thinwire.auto.search.dry_run import dry_run
from thinwire.auto.search.input_format import with_input_format
from thinwire.auto.search.selection import Search
from thinwire.auto.settings import require_known
from thinwire.auto.strategy import Strategy
from thinwire.auto.task import Task
from thinwire.comm import Group, describe_tensor, require_equal, run_on_all
from thinwire.comm.job import join_job, own_device
from thinwire.errors import warn
from thinwire.sharding.api import check_model

logger = logging.getLogger(__name__)

DEFAULT_TIME_LIMIT = 60.0
# These stay on a model, and would surprise in a second call. Sharding stays too, but that is refused.
_LASTING = ("half", "fp8", "checkpoint", "amp_native", "native_dynamo")


def auto_accelerate(
    model: nn.Module,
    optim_func: Callable[..., Optimizer] | None = None,
    dataset: Any = None,
    loss_func: Callable[[Any, Any], Any] | None = None,
    prepare_input: Callable[[Any, torch.device], Any] | None = None,
    model_input_format: str | None = None,
    optim_args: Mapping[str, Any] | None = None,
    optim_param_func: Callable[[nn.Module], Any] | None = None,
    dataloader_args: Mapping[str, Any] | None = None,
    distributed_sampler_cls: Callable[..., Any] | None = None,
    excluded: Iterable[str] | None = None,
    included: Iterable[Any] | None = None,
    load_strategy: Strategy | Iterable[Any] | str | os.PathLike[str] | None = None,
    lr_scheduler_cls: Callable[..., Any] | None = None,
    lr_scheduler_args: Mapping[str, Any] | None = None,
    finetune_strategy: bool = False,
    save_strategy_to_file: str | os.PathLike[str] | None = None,
    *,
    ignore_dryrun_on_load_strategy: bool = True,
    verbose: bool = False,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    find_unused_parameters: bool = False,
    sample_batch: Any = None,
    batch_size: int | None = None,
    sampler_seed: int = 0,
    device: torch.device | str | None = None,
    **unknown: Any,
) -> tuple[bool, Result | None, Strategy]:
    """Picks a way to train that suits the model, the memory and the links, and applies it.

    Every rank calls it. Under torchrun it starts the process group, if there is none. The arguments are
    those of ATorch's function of the same name.

    The search predicts each strategy's time and memory, and then tries the best few in *dry runs*: a few
    steps of a copy of the model, on the dataset's first rows. They leave your weights, gradients, random
    states and loader as they were. They need room for that copy, beyond `memory_limit`.

    Args:
        model: a plain module, which is changed in place. Call `result.model` afterwards. Every rank starts
            from the first one's weights.
        optim_func: an optimizer's class, or a function that builds one from the parameters.
        dataset: becomes `result.dataloader`, which gives each rank its own part.
        loss_func: a criterion such as `F.cross_entropy`, which takes `(output, y)`, or a function that takes
            `(batch, output)`. It returns the loss, or a sequence that starts with it. If it is a module, all
            ranks take the first one's weights. For other parameters that it uses, such as a teacher's, call
            `thinwire.sync_model` first, or the first step raises `MismatchError` if they differ.
        prepare_input: `prepare_input(batch, device)` returns the batch to use. By default it moves every
            tensor to the device.
        model_input_format: how a dry run calls the model. "input_target" is `model(x)` for a batch `(x, y)`,
            where several inputs may come before `y`. "unpack_sequence" is `model(*batch)`, and "unpack_dict"
            is `model(**batch)`. None is `model(batch)`, or "input_target" if the model refuses that.
        optim_args: keywords for `optim_func`.
        optim_param_func: takes the model, and returns the parameters or parameter groups to train. They may
            include parameters outside the model, such as a loss's, which are then kept equal on all ranks.
        dataloader_args: keywords for `DataLoader`. Their `batch_size` is the total over all ranks. The
            order of a shuffle comes from `sampler_seed` and `set_epoch`, and not from a `generator`.
        distributed_sampler_cls: takes the place of torch's `DistributedSampler`.
        excluded: methods that the search may not use.
        included: methods that it must use. "vote", "local_sgd" and "streaming" only become candidates.
        load_strategy: a list of `name` or `(name, config)`, a `Strategy` or its file. None searches.
        lr_scheduler_cls: the scheduler is `lr_scheduler_cls(optimizer, **lr_scheduler_args)`.
        lr_scheduler_args: give the rates that suit `optim_func`. If a vote or streaming replaces that
            optimizer, they are scaled along with its rate. A scheduler that you build yourself is not.
        finetune_strategy: searches again, keeping the methods of `load_strategy` but not its sizes.
        save_strategy_to_file: where the first rank writes the strategy, as JSON.
        ignore_dryrun_on_load_strategy: False tries `load_strategy` on a copy first, as `memory_limit` does.
        verbose: the first rank prints the search and its result.
        time_limit: seconds for the search, by default 60. Two plain steps always run. If no time is left
            for a dry run, the prediction decides, with a warning.
        memory_limit: the most bytes of tensors that a worker may hold. By default, 90% of its device's.
        find_unused_parameters: DDP's option, for a model that leaves some out of a step.
        sample_batch: one rank's batch for the dry runs. Pass it if you keep your own loader, or if the
            dataset's first rows are not its largest.
        batch_size: the total over all ranks, if `dataloader_args` has none.
        sampler_seed: the seed for shuffling.
        device: by default this rank's GPU, or the CPU if there is none.

    Returns:
        `(True, result, strategy)`. If nothing runs or fits, it warns and returns `(False, None, strategy)`,
            with the model unchanged and the causes in `strategy.notes`.

    Examples:
        >>> data = torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randint(3, (32,)))
        >>> _, result, strategy = auto_accelerate(
        ...     torch.nn.Linear(4, 3), torch.optim.AdamW, data, torch.nn.CrossEntropyLoss(),
        ...     batch_size=8, load_strategy=["amp_native"])
        >>> for batch in result.dataloader:
        ...     x, y = result.prepare_input(batch, result.args["device"])
        ...     result.optim.zero_grad()
        ...     result.loss_func(result.model(x), y).backward()
        ...     result.optim.step()
    """
    for name in unknown:
        require_known("a keyword of auto_accelerate", name, _KEYWORDS, TypeError)
    _check(model, time_limit=time_limit, memory_limit=memory_limit)
    if lr_scheduler_cls is not None and optim_func is None:
        raise ValueError("lr_scheduler_cls needs optim_func")
    if lr_scheduler_args and lr_scheduler_cls is None:
        raise ValueError("lr_scheduler_args needs lr_scheduler_cls")
    for name, value in {"optim_args": optim_args, "optim_param_func": optim_param_func}.items():
        if value and optim_func is None:
            warn(f"{name} has no effect without optim_func")
    placed = next((param.device for param in model.parameters() if not param.is_cpu), None)
    task = Task(
        own_device(device or placed),
        Batches(
            dataset, dataloader_args or {}, distributed_sampler_cls, sampler_seed, sample_batch, batch_size
        ),
        optim_func,
        optim_args or {},
        optim_param_func,
        loss_func,
        prepare_input or to_device,
        model_input_format,
        find_unused_parameters,
        partial(lr_scheduler_cls, **(lr_scheduler_args or {})) if lr_scheduler_cls else None,
    )
    if earlier := vars(model).get("_applied_methods", []):
        warn(f"the model keeps {', '.join(earlier)} from an earlier auto_accelerate(): pass a new one")
    world = join_job(task.device)

    def say(text: str) -> None:
        for line in text.splitlines() if world.rank == 0 else []:
            console.say(line) if verbose else logger.info(line)

    strategy = _given_strategy(load_strategy, world)
    searches = load_strategy is None or finetune_strategy
    space = SearchSpace.read(included or [], excluded or [], strategy) if searches else None
    if space is None and (included or excluded):
        warn("included and excluded have no effect on load_strategy, unless finetune_strategy is set")
    checks = memory_limit is not None or not ignore_dryrun_on_load_strategy
    facts = {
        "load_strategy": _without_addresses(strategy),
        "the search": _without_addresses(space),
        "a dry run": (checks, task.can_run),
        "time_limit": time_limit,
        "saving": bool(save_strategy_to_file),
    }
    require_equal(world, "auto_accelerate()", facts | _facts_of(model, task))
    missing = world.share("auto_accelerate()", precision.missing_features(task.device))
    task = replace(task, missing_features=frozenset().union(*missing))
    if searches or checks:
        task = with_input_format(model, task, world.size)
    time_limit = time_limit or DEFAULT_TIME_LIMIT
    if space is not None:
        search = Search(model, task, world, space, time_limit=time_limit, memory_limit=memory_limit, say=say)
        works, strategy = search.run()
    else:
        strategy = resolve(strategy, model, task, world.size)
        # What follows a semicolon was found when the strategy was last applied, perhaps to another model.
        strategy.reasons = {
            m: strategy.reasons.get(m, "").partition("; ")[0] or "asked for" for m, _ in strategy
        }
        works = not checks or _passes_dry_run(strategy, model, task, world, time_limit, memory_limit)
    if not works:
        causes = " ".join(strategy.notes)
        warn(f"auto_accelerate found nothing that works, and left the model as it was. {causes}")
        return False, None, strategy
    if save_strategy_to_file:  # a bad path is found before the model is changed
        _save(strategy, save_strategy_to_file, world)

    readers, reader = strategy.layout.readers, strategy.layout.reader_of(world.rank)
    loader = task.batches.loader(readers, reader)
    result = apply(strategy, model, task, ProcessGroups(strategy, task.device))
    result.args.update(data_rank=reader, data_size=readers)
    if lasting := [name for name in _LASTING if name in strategy or name in earlier]:
        vars(model)["_applied_methods"] = lasting
    for name, reason in strategy.dropped.items() if world.rank == 0 else []:
        warn(f"{name} is not applied: {reason}")
    if save_strategy_to_file:
        _save(strategy, save_strategy_to_file, world)
    say(str(strategy))
    return True, result._replace(dataloader=loader), strategy


_KEYWORDS = [name for name in auto_accelerate.__annotations__ if name not in ("unknown", "return")]


def _check(model: nn.Module, **limits: float | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, DistributedDataParallel):
        raise ValueError("the model is already under DDP: pass the plain one, and the strategy will wrap it")
    check_model(model, may_be_empty=False)
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
            raise ValueError(f"{name} must be a positive number or None, not {limit!r}")


def _without_addresses(value: Any) -> str:
    """One function has another address in each process."""
    return re.sub(r" at 0x\w+", "", repr(value))


def _facts_of(model: nn.Module, task: Task) -> dict[str, Any]:
    """Ranks that differed in these would choose unlike strategies, or read overlapping batches."""
    batches = task.batches
    arguments = {
        "optim_func": task.optim_func,
        "dataset": batches.dataset,
        "sample_batch": batches.sample_batch,
    }
    facts = {
        "the arguments given": [name for name, value in arguments.items() if value is not None],
        "batch_size": batches.global_batch,
        "sampler_seed": batches.sampler_seed,
        "find_unused_parameters": bool(task.find_unused_parameters),
    }
    for name, param in model.named_parameters():
        facts[f"the parameter {name}"] = describe_tensor(param) + ", frozen" * (not param.requires_grad)
    return facts


def _given_strategy(given: Any, world: Group) -> Strategy:
    """Only the first rank reads a file, so the hosts need no shared disk."""
    if isinstance(given, bytes):
        raise ValueError(
            "load_strategy takes no bytes, since pickles are never opened: give a list of methods"
        )
    if not isinstance(given, str | os.PathLike):
        return given if isinstance(given, Strategy) else Strategy(given or [])
    texts = run_on_all(
        world, "reading the strategy", lambda: world.rank or Strategy.load(given).to_json(), ValueError
    )
    return Strategy.from_json(texts[0])


def _save(strategy: Strategy, path: str | os.PathLike[str], world: Group) -> None:
    strategy.to_json()  # what no file can hold is refused on all ranks
    run_on_all(world, "saving the strategy", lambda: None if world.rank else strategy.save(path), OSError)


def _passes_dry_run(
    strategy: Strategy, model: nn.Module, task: Task, world: Group, limit: float, memory: float | None
) -> bool:
    if not task.can_run:
        raise ValueError("a dry run of load_strategy needs loss_func, and sample_batch or an indexed dataset")
    memory = min(world.share("the memory", memory or math.inf))
    outcome = dry_run(strategy, model, task, world, memory=memory, timed=0, limit=limit)
    strategy.notes.append(f"Dry run: {outcome}.")
    return outcome.failure is None
