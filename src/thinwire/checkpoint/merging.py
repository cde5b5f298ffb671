"""The state of several saved LocalSGD workers as one, for a run that resumes with other workers.

They need not have the same entries. One that a round left out for a NaN has no inner state and no error
feedback, and it has no part in the next transfer.
"""

from collections import Counter, defaultdict
from typing import Any

from thinwire._utils.tree import decode, entries
from thinwire.checkpoint.reader import Reader
from thinwire.optim.local_sgd import saved


def merge_local_sgd(reader: Reader) -> tuple[Any, dict[str, float]]:
    """Returns the encoded state dict with every worker's entries, and factors for some tensors' means.

    A mean covers the workers that have the tensor. Where the others count as zero, the factor makes up
    for them.
    """
    workers = [entries(tree["optimizer"]) for tree in reader.trees()]
    state: dict[Any, dict[Any, Any]] = defaultdict(dict)
    holders: Counter[str] = Counter()
    for worker in workers:
        for key, entry in entries(worker["state"]).items():
            for name, node in entries(entry).items():
                state[key].setdefault(name, node)
                if name in saved.ZERO_IF_MISSING:
                    holders[node["tensor"]] += 1
    first = min(workers, key=lambda worker: saved.is_absent(decode(worker["param_groups"], reader.outline)))
    merged = {**first, "state": _encoded({key: _encoded(entry) for key, entry in state.items()})}
    return _encoded(merged), {name: count / len(workers) for name, count in holders.items()}


def _encoded(values: dict[Any, Any]) -> Any:
    """The inverse of `entries`."""
    return {"dict": list(values.items())}
