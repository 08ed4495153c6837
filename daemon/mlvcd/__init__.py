"""A recorder built on a learned video codec. `Reader` and `Writer` expose `.mlvc` frames as arrays."""

from importlib import import_module
from typing import TYPE_CHECKING

from mlvcd.errors import BackendError, FormatError, MlvcdError, ModelError, UsageError

if TYPE_CHECKING:
    from mlvcd.api.reader import Frame, Reader
    from mlvcd.api.writer import Writer
    from mlvcd.media.picture import Picture

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "FormatError",
    "Frame",
    "MlvcdError",
    "ModelError",
    "Picture",
    "Reader",
    "UsageError",
    "Writer",
]

# Imported lazily, so that commands such as `mlvcd idr` do not load NumPy and ONNX Runtime.
_LAZY_MODULES = {
    "Picture": "mlvcd.media.picture",
    "Frame": "mlvcd.api.reader",
    "Reader": "mlvcd.api.reader",
    "Writer": "mlvcd.api.writer",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'mlvcd' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
