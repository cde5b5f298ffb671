"""The summary that a run leaves when it ends."""

from dataclasses import asdict
from typing import Any

from thinwire._utils.hashing import hash_tensors
from thinwire.comm import Group
from thinwire.comm.shards import local
from thinwire.train.learner import Learner
from thinwire.train.options import TrainOptions
from thinwire.train.totals import Totals


def summarize(
    options: TrainOptions, learner: Learner, group: Group, totals: Totals, val_loss: float
) -> dict[str, Any]:
    """Every worker calls it."""
    hashes = group.share("the summary", hash_tensors(map(local, learner.model.parameters())))
    return {
        "val_loss": val_loss,
        "steps": totals.step,
        "finished": totals.step >= options.steps,
        "workers": group.size,
        "shard": options.shard,
        "optimizer": options.optimizer,
        "dtype": options.dtype,
        "parameters": learner.parameters,
        "bits_per_param_step": 8 * totals.bytes_sent / learner.parameters / totals.step,
        "kernel": learner.kernel,
        "replicas_identical": all(
            theirs == hashes[rank % options.shard] for rank, theirs in enumerate(hashes)
        ),
        **{name: value for name, value in asdict(totals).items() if name != "step"},
    }
