"""What a run of `thinwire train` tells of itself, and how a joiner takes its options from that."""

from collections.abc import Iterator
from typing import Any

from thinwire._utils.hashing import hash_json
from thinwire.data.files import expand_user
from thinwire.errors import InputError, MismatchError, warn
from thinwire.optim.methods import METHODS
from thinwire.train.flags import Parser, add_flag, flag, options_of
from thinwire.train.lm.choice import AUTO
from thinwire.train.lm.options import DATA_OPTIONS, OWN_OPTIONS, PROGRAM, TrainOptions, run_folder
from thinwire.train.paths import model_identity

_NOT_RECORDED = ("shard", "min_workers", "vote_rounds", "overlap", "balance", "own_data")  # or not always
_MAY_DIFFER = (*OWN_OPTIONS, "overlap")  # a joiner has the run's, unless it gives others


def describe_run(options: TrainOptions, first_step: int = 0) -> dict[str, Any]:
    """For `ElasticGroup.describe`. `first_step` is that of the checkpoint which the run resumes."""
    values = options.recorded | {name: getattr(options, name) for name in _NOT_RECORDED}
    values["min_workers"] = options.min_workers or 1
    if _is_folder(options.model):
        values["model"] = str(expand_user(values["model"]).resolve())
    own = ("data", "report_to", *options.left_open)  # a tracker may send data away, so each machine must ask
    return {
        "program": PROGRAM,
        "options": {name: value for name, value in values.items() if name not in own and value is not None},
        "left_open": options.left_open,
        "model": options.model and model_identity(options.model),
        "data": options.data[:3],  # only for a message
        "first_step": first_step,
    }


def local_inputs(options: TrainOptions) -> list[str]:
    """The flags for what cannot come from the run, since each machine reads it from its own disk."""
    model = ["--model", str(options.model)] if _is_folder(options.model) else []
    return [*(["--data", *options.data] if options.data else []), *model]


def is_run_of(options: TrainOptions, report: dict[str, Any]) -> bool:
    """Whether that run was begun with these very options."""
    theirs = report["description"]
    return hash_json(theirs) == hash_json(describe_run(options, theirs.get("first_step")))


def flags_from_run(given: dict[str, Any], description: Any) -> dict[str, Any]:
    """The run's options that are not among those `given`. Raises if the two conflict."""
    if description == {}:
        warn(f"that run does not tell its options, so it may not be one of {PROGRAM}")
        return {}
    match description:
        case {
            "program": str(program),
            "options": dict(options),
            "left_open": list(left_open),
            "model": str() | None as model,
            "data": list(data),
        } if program == PROGRAM:
            theirs = _parse(options)
        case _:
            raise MismatchError(f"cannot join: that run is not one of {PROGRAM}. Run what its workers run")
    _require_model(given.get("model"), theirs.get("model"), model)
    given = {name: value for name, value in given.items() if (name, value) != ("optimizer", AUTO)}
    for name, ours in given.items():
        if name in left_open and name not in _MAY_DIFFER:
            raise MismatchError(f"cannot join: the run has chosen its {flag(name)} itself, so leave that out")
        if name not in ("model", *_MAY_DIFFER) and theirs.get(name, ours) != ours:
            raise MismatchError(
                f"cannot join: all workers must agree on {flag(name)}, which is {_shown(theirs[name])} in "
                f"the run and {_shown(ours)} here. Leave it out to take the run's"
            )
    method, dtype = METHODS.get(theirs.get("optimizer", "")), theirs.get("dtype")
    if method and method.votes and given.get("dtype", dtype) != dtype:
        remedy = f"Give --compute-dtype {given['dtype']} instead" if dtype == "fp32" else "Leave it out"
        raise MismatchError(
            f"cannot join: under a vote all workers hold the same weights, so they must agree on --dtype, "
            f"which is {dtype} in the run and {given['dtype']} here. {remedy}"
        )
    if data and "data" not in given:
        earlier = run_folder(given.get("out", TrainOptions.out), None).resumed()
        if not (earlier and earlier.options.get("data")):
            what = "copy, or with its own data" if theirs.get("own_data") else "copy"
            raise InputError(f"the run trains on {_shown(data)}: give --data with this machine's {what}")
    if given.keys() & DATA_OPTIONS[1:] or theirs.get("own_data"):  # its columns are not the run's
        theirs = {name: value for name, value in theirs.items() if name not in DATA_OPTIONS}
    return {name: value for name, value in theirs.items() if name not in given}


def as_words(values: dict[str, Any]) -> Iterator[str]:
    """The flags that give these options."""
    for name, value in values.items():
        yield from [flag(name), *map(str, value)] if isinstance(value, list) else [f"{flag(name)}={value}"]


def _parse(options: dict[str, Any]) -> dict[str, Any]:
    """As flags, so that they meet the same checks. None of this machine's own options is among them."""
    parser, own = (
        Parser(prog=PROGRAM, add_help=False),
        {"data", "report_to", *TrainOptions.of_one_start} - {*_NOT_RECORDED},
    )
    for entry in options_of(TrainOptions):
        if entry.name not in own:
            add_flag(parser, entry, flag)
    try:
        return vars(parser.parse_args(list(as_words(options))))
    except InputError as error:
        raise MismatchError(
            f"cannot join: install the run's version of thinwire, since this one refuses its options: {error}"
        ) from None


def _require_model(ours: str | None, theirs: str | None, identity: str | None) -> None:
    """A folder may have any path on a machine. The run's own will do if it holds the same files here."""
    name = ours or theirs
    if (name and model_identity(name)) == identity:
        return
    if identity == theirs:
        runs, remedy = theirs or "the built-in one", "Leave it out to take the run's"
        if ours is None:  # the name is also that of a folder here
            remedy = "Start from another directory"
    else:
        runs = f"{theirs}, {identity},"
        remedy = "Copy the run's folder to this machine, and name it with --model"
    here = "missing" if name is None or (ours is None and not _is_folder(name)) else model_identity(name)
    raise MismatchError(
        f"cannot join: all workers must agree on --model, which is {runs} in the run and {here} here. "
        f"{remedy}"
    )


def _is_folder(model: str | None) -> bool:
    return model is not None and expand_user(model).is_dir()


def _shown(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
