"""Reads the tensors of a PyTorch checkpoint without PyTorch.

A checkpoint is a pickle, which can call any global. The unpickler here maps the few globals that tensors need
to local functions, and rejects all others.
"""

import io
import pickle
import re
import zipfile
import zlib
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlvcd.errors import ModelError, describe_error
from mlvcd.model.graph import Arrays

MAX_ARCHIVE_BYTES, MAX_PICKLE_BYTES = 1_000_000_000, 4_000_000
STORAGE_DTYPES = {
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "DoubleStorage": "<f8",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
_LEGACY_PREFIX = re.compile(r"^(feature_adaptor_[ip]\.)(?!conv\.)")
_PARSE_ERRORS = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, EOFError, OSError, MemoryError, RuntimeError),
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        super().__init__(io.BytesIO(archive.read(member)))
        directory = member.filename.removesuffix("data.pkl")
        self._read_storage = cache(lambda key: archive.read(f"{directory}data/{key}"))

    def find_class(self, module: str, name: str) -> Any:
        def rebuild_tensor(data: NDArray[Any], offset: int, shape: Any, strides: Any, *_: object) -> Any:
            size = data.itemsize  # NumPy rejects a view that exceeds its buffer
            return np.ndarray(shape, data.dtype, data, offset * size, [stride * size for stride in strides])

        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return rebuild_tensor
            case "torch._utils", "_rebuild_parameter":
                return lambda data, *_: data
            case "torch", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        raise ModelError(f"the pickle uses the forbidden global {module[:60]}.{name[:60]}; no code was run")

    def persistent_load(self, pid: Any) -> NDArray[Any]:
        _, dtype, key, *_ = pid
        if dtype not in STORAGE_DTYPES.values():
            raise TypeError("a tensor storage has an unknown dtype")
        return np.frombuffer(self._read_storage(str(key)), dtype)


def _unpickle_archive(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        member = next((info for info in members if info.filename.endswith("/data.pkl")), None)
        if member is None:
            raise ValueError("the archive has no data.pkl")
        if member.file_size > MAX_PICKLE_BYTES or sum(info.file_size for info in members) > MAX_ARCHIVE_BYTES:
            raise ValueError(f"data.pkl exceeds {MAX_PICKLE_BYTES} bytes, or the archive {MAX_ARCHIVE_BYTES}")
        return _TensorUnpickler(archive, member).load()


def read_checkpoint(path: Path) -> Arrays:
    """Return the tensors, with their names normalized as by Microsoft's loader."""
    try:
        state = _unpickle_archive(path)
        for wrapper in ("state_dict", "net"):
            state = state.get(wrapper, state)
        tensors = {_LEGACY_PREFIX.sub(r"\1conv.", key.removeprefix("module.")): x for key, x in state.items()}
    except _PARSE_ERRORS as error:
        raise ModelError(
            f"not a valid checkpoint of PyTorch 1.6 or later: {describe_error(error)[:200]}"
        ) from None
    if invalid := next((name for name, value in tensors.items() if not isinstance(value, np.ndarray)), None):
        raise ModelError(f"checkpoint entry {invalid[:80]} is not a tensor")
    return tensors
