"""The interface of the NPU back ends, and conversions to the NPU's native tensor layout."""

import signal
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

LANES = 8

type Planes = NDArray[np.int16]
"""The bits of an fp16 tensor in the native NC1HWC2 layout: channels / LANES, rows, columns, LANES."""


class NpuSession(Protocol):
    """One build on one core, with the reference slots."""

    def get_tensor(self, name: str) -> Planes:
        """An input to fill before `run`, or an output to read after it."""

    def run(self, feature_slot: int, memory_slot: int, target: int) -> None:
        """Run one job: read the reference's two tensors from their slots, and write both to `target`."""

    def get_slot(self, slot: int) -> tuple[Planes, Planes]:
        """The feature tensor and the memory tensor in `slot`."""


def describe_exit_status(returncode: int) -> str:
    return (returncode < 0 and signal.strsignal(-returncode)) or f"status {returncode}"


def view_chw_planes(tensor: NDArray[np.int16]) -> Planes:
    return tensor.reshape(-1, LANES, *tensor.shape[1:]).transpose(0, 2, 3, 1)


def view_hwc_planes(tensor: NDArray[Any]) -> NDArray[Any]:
    return tensor.reshape(*tensor.shape[:2], -1, LANES).transpose(2, 0, 1, 3)
