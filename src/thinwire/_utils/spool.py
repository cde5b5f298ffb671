"""Copies of tensors that wait in a temporary file, since a second model may not fit in memory."""

import logging
import shutil
import tempfile
import threading
import weakref
from functools import partial
from io import FileIO

import torch
from torch import Tensor

from thinwire._utils import deferred, system
from thinwire._utils.hashing import bytes_of

logger = logging.getLogger(__name__)

_MEMORY_BYTES = 2**24  # so a small state never touches the disk
_SPARE_BYTES = 2**30  # of the disk, which the run's logs and checkpoints need too


class Spool:
    """The file has no name, and goes with the last of its tensors or with the process.

    One thread may keep tensors while others read them.
    """

    def __init__(self) -> None:
        self._file: FileIO | None = None
        self._lock, self._room, self._end = threading.Lock(), _MEMORY_BYTES, 0
        self._has_failed = False

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which is `Deferred` if it is in the file."""
        if tensor.nbytes >= deferred.LEAST_BYTES and tensor.nbytes > self._room and not self._has_failed:
            try:
                read = partial(self._read, self._write(tensor), tensor.shape, tensor.dtype)
                return deferred.deferred(tensor, read, device="cpu")
            except OSError as error:
                self._has_failed = True
                logger.warning(
                    "a copy of the run's state stays in memory, since it cannot be written to a temporary "
                    "file: %s. Set TMPDIR to a folder on a disk with room",
                    error,
                )
        self._room -= tensor.nbytes
        return tensor.detach().to("cpu", copy=True)

    def _write(self, tensor: Tensor) -> int:
        folder, data = system.temporary_folder_on_disk(), bytes_of(tensor).cpu().numpy().data
        if (free := shutil.disk_usage(folder).free) < len(data) + _SPARE_BYTES:
            raise OSError(f"{folder} has only {free / 1e9:.1f} GB free")
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start, self._end = self._file.seek(self._end), self._end + len(data)
            while data:
                data = data[self._file.write(data) :]
        return start

    def _read(self, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        data = bytes_of(tensor).numpy().data
        assert self._file is not None
        with self._lock:
            self._file.seek(start)
            while data:
                if not (count := self._file.readinto(data)):
                    raise OSError("the temporary file with a copy of the run's state was cut short")
                data = data[count:]
        return tensor
