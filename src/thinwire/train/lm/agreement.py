"""What the workers of `thinwire train` must have in common."""

from typing import Any

from thinwire.train.flags import flag
from thinwire.train.lm.options import OWN_OPTIONS, TrainOptions
from thinwire.train.paths import model_identity


def common_options(options: TrainOptions, fingerprint: str) -> dict[str, Any]:
    """By their flags. The model and the data, of this `fingerprint`, may have any path on a machine."""
    common = options.recorded | dict.fromkeys(options.left_open, "the default")
    common = {name: value for name, value in common.items() if name not in OWN_OPTIONS}
    common |= {"own_data": options.own_data, "data": fingerprint, "min_workers": options.min_workers or 1}
    common |= {"vote_rounds": options.vote_rounds, "bits": options.bits}
    common["model"] = options.model and model_identity(options.model)
    if not options.is_elastic:
        # With it the ballots leave before the poll, and Gloo aborts if workers send in different orders.
        common["overlap"] = options.overlap
    return {flag(name): value for name, value in common.items()}


def common_precision(options: TrainOptions) -> dict[str, Any]:
    """It depends on the optimizer. Each name says why."""
    method, facts = options.method, dict[str, Any]()
    if method.votes:
        facts["--dtype, which a vote's weights have (only --compute-dtype may differ)"] = options.dtype
    if method.votes or method.uses_ddp:
        facts["computing in fp16, whose loss scale they would share"] = options.arithmetic == "fp16"
    if method.uses_ddp and options.has_mesh:
        facts["the dtype in which they average gradients"] = options.arithmetic
    return facts


def common_to_shards(options: TrainOptions) -> dict[str, Any]:
    """They gather the weights together, in each pass."""
    batch_size = "the default" if "batch_size" in options.left_open else options.batch_size
    values = {
        "--batch-size": batch_size,
        "--accumulation": options.accumulation,
        "the dtype": options.arithmetic,
    }
    return {f"{name} within a replica": value for name, value in values.items()}
