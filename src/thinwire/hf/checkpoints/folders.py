"""The `checkpoint-N` folders of a run: which to resume from, whether one is whole, and which to remove."""

import itertools
import logging
import pickletools
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from thinwire.checkpoint import durable
from thinwire.comm import Group, resolve_group, run_on_all
from thinwire.errors import CheckpointError, warn
from thinwire.hf.checkpoints.disks import is_first_on_its_disk
from thinwire.train.run_record import TRAINER_STATE, checkpoints_in, read_json

logger = logging.getLogger(__name__)

SUBFOLDER = "thinwire"
# Our entry among the callbacks' states, the only open part of trainer_state.json. It implies checksums.
RECORD = "thinwire"
_TOPIC = "Trainer's checkpoint"
_UNCHECKED = (SUBFOLDER, "training_args.bin", "README.md")  # the first has its own, and the rest is not read
_CHUNK_BYTES = 2**25


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Empty for a checkpoint that is incomplete. Whether the rest is whole is for `verify` to say."""
    return read_json(checkpoint / TRAINER_STATE)


def seal(draft: Path) -> None:
    durable.write_checksums(draft, durable.checksums_of(draft, skip=_UNCHECKED))


def verify(checkpoint: Path) -> None:
    """Raises ValueError, naming a file that is missing or has changed."""
    if durable.verify_checksums(checkpoint):
        return
    if not (state := read_state(checkpoint)):
        raise ValueError(f"{checkpoint / TRAINER_STATE} is missing or damaged")
    if RECORD in (state.get("stateful_callbacks") or {}):
        raise ValueError(f"{checkpoint / durable.CHECKSUMS} is missing, as after an unfinished copy")
    for config in checkpoint.rglob("adapter_config.json"):  # the Trainer would pass over such an adapter
        if not any(config.parent.glob("adapter_model.*")):
            raise ValueError(f"{config.with_name('adapter_model.safetensors')} is missing")
    logger.warning("%s was saved without checksums, so its weights cannot be verified", checkpoint)


def read_switches(checkpoint: Path, names: Collection[str]) -> dict[str, bool]:
    """Those of the Trainer's pickled arguments, or none. The pickle is only scanned, so it runs no code."""
    try:
        with zipfile.ZipFile(checkpoint / "training_args.bin") as archive:
            [pickled] = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
        words = [value or op.name for op, value, _ in pickletools.genops(pickled) if "PUT" not in op.name]
    except (OSError, ValueError, zipfile.BadZipFile):
        return {}
    return {name: value == "NEWTRUE" for name, value in itertools.pairwise(words) if name in names}


def newest_checkpoint(output_dir: str, group: Group | None = None) -> str | None:
    """The one to resume from, or None if no worker has any. Every worker must call it.

    In a fixed group it is the newest that all have. Members of an elastic one are sent the newest that any
    has, since a disk may have been full, or new to the run.
    """
    root, members = Path(output_dir), resolve_group(group)
    durable.restore_folders(root)
    steps = checkpoints_in(root)
    own = [step for step, path in steps.items() if read_state(path)]
    found, complete = zip(*members.share(_TOPIC, [list(steps), own]), strict=True)
    if any(found) and not any(complete):
        missing = root / f"checkpoint-{max(set().union(*found))}" / TRAINER_STATE
        raise CheckpointError(
            f"{missing} is missing or damaged, as after an unfinished copy, and there is no other "
            "checkpoint: complete the folder, or move it away"
        )
    combine = set.union if members.is_elastic else set.intersection
    newest = max(combine(*map(set, complete)), default=None)
    if newest is None and any(complete):
        raise CheckpointError(f"no checkpoint in {root} is on all hosts: copy one to those that lack it")
    if newest is None:
        return None
    if passed_over := [path.name for step, path in sorted(steps.items()) if step > newest]:
        warn(f"{', '.join(passed_over)} in {root}: not complete on all workers, and so passed over")
    checkpoint = root / f"checkpoint-{newest}"
    if not all(newest in theirs for theirs in complete):
        members.together(_TOPIC, lambda present: _copy_to_all(present, checkpoint))
    return str(checkpoint)


def _copy_to_all(members: Group, checkpoint: Path) -> None:
    have = members.share(_TOPIC, bool(read_state(checkpoint)))
    if not any(have):
        raise CheckpointError(f"the only worker that had {checkpoint} was lost")
    source = have.index(True)
    receives = is_first_on_its_disk(members, checkpoint.parent) and not have[members.rank]

    def list_files() -> dict[str, int]:
        if members.rank != source:
            return {}
        verify(checkpoint)
        paths = (path for path in checkpoint.rglob("*") if path.is_file())
        return {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in paths}

    sizes = run_on_all(members, _TOPIC, list_files, CheckpointError)[source]
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in sizes):
        raise CheckpointError(f"worker {source} offers files outside of {checkpoint}")
    chunks = _broadcast_files(members, source, checkpoint, sizes)

    def store() -> None:
        with durable.draft_in(checkpoint.parent) as draft:
            for name, chunk in chunks:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                with (draft / name).open("ab") as file:
                    file.write(chunk.numpy().data)
            durable.replace_folder(draft, checkpoint)

    problem = None
    try:
        if receives:
            store()
    except OSError as error:
        problem = f"{checkpoint} is not on one worker's disk, and cannot be copied there: {error}"
    for _ in chunks:  # every member takes part in every broadcast
        pass
    if problem := next(filter(None, members.share(_TOPIC, problem)), None):
        raise CheckpointError(problem)
    if receives:
        warn(f"{checkpoint} was not on this worker's disk, so it was copied from worker {source}")


def _broadcast_files(
    members: Group, source: int, folder: Path, sizes: dict[str, int]
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, size in sizes.items():
        for start in range(0, max(size, 1), _CHUNK_BYTES):
            chunk = torch.empty(min(size - start, _CHUNK_BYTES), dtype=torch.uint8)
            if members.rank == source:
                chunk = torch.from_numpy(np.fromfile(folder / name, np.uint8, len(chunk), offset=start))
            yield name, members.broadcast(chunk, source) if size else chunk


def rotate(root: Path, limit: int | None, step: int, best: str | None) -> None:
    """Keeps the checkpoint of `step`, the best, and the latest before `step` up to `limit` in all.

    An incomplete one takes no place, and goes only once it is older than all of those.
    """
    steps = checkpoints_in(root)
    if not limit or limit < 0 or step not in steps:
        return
    complete = [number for number, path in steps.items() if read_state(path)]
    kept = {step, *(number for number in complete if best and steps[number].name == Path(best).name)}
    for number in sorted(complete, key=lambda number: (number <= step, number), reverse=True):
        if len(kept) < limit:
            kept.add(number)
    remove(path for n, path in steps.items() if n not in kept and (n in complete or n < min(kept)))


def remove(checkpoints: Iterable[Path]) -> None:
    """Each is renamed first, so that half a removal is never taken for a checkpoint."""
    for path in checkpoints:
        try:
            with durable.draft_in(path.parent) as draft:
                path.rename(draft / path.name)
        except OSError as error:
            warn(f"{path} could not be removed: {error}")
