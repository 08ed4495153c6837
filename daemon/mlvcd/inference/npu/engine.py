"""Runs one band on an NPU session, and validates every output."""

import time
from collections.abc import Collection, Mapping
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlvcd.codec.references import ZERO_SLOT, InferenceRequest
from mlvcd.errors import BackendError
from mlvcd.inference.banded_network import InferenceStartBarrier, Tensors
from mlvcd.inference.npu import interface as io
from mlvcd.inference.npu.session import LANES, NpuSession, Planes, view_chw_planes, view_hwc_planes
from mlvcd.media.picture import Pixels


class NpuEngine:
    def __init__(
        self, session: NpuSession, rows: Mapping[str, NDArray[Any]], inputs: Collection[str]
    ) -> None:
        """`rows` holds the model's gain tables, and `inputs` the names of the build's input tensors."""
        self.graph_seconds = 0.0
        self.start_barrier = InferenceStartBarrier()
        self._session = session
        self._rows: dict[str, Planes] = {
            name: table.astype(np.float16).view(np.int16).reshape(len(table), -1, 1, 1, LANES)
            for name, table in rows.items()
            if name in inputs
        }
        self._memory_slots = [ZERO_SLOT] * (ZERO_SLOT + 1)  # by slot; a cleared memory tensor maps to BLANK
        self._tokens = cycle(io.TOKENS)

    def encode(self, request: InferenceRequest, blocks: Pixels, symbols: Tensors) -> None:
        _write_tensor(view_hwc_planes(blocks), io.PIXELS_IN, self._session.get_tensor(io.PICTURE_IN))
        self._run_graph(request)
        for name, tensor in symbols.items():
            _read_tensor(self._session.get_tensor(name), io.SYMBOLS, view_chw_planes(tensor), "symbols")

    def decode(self, request: InferenceRequest, symbols: Tensors, blocks: Pixels) -> None:
        for name, tensor in symbols.items():
            clipped = tensor.clip(io.SYMBOLS.low, io.SYMBOLS.high)
            _write_tensor(view_chw_planes(clipped), io.SYMBOLS, self._session.get_tensor(name))
        self._run_graph(request)
        planes = self._session.get_tensor(io.PICTURE_OUT)
        _read_tensor(planes, io.PIXELS_OUT, view_hwc_planes(blocks), "pixels")

    def _run_graph(self, request: InferenceRequest) -> None:
        session = self._session
        for name, table in self._rows.items():
            np.copyto(session.get_tensor(name), table[request.get_row(name)])
        token = next(self._tokens)
        session.get_tensor(io.TOKEN_IN).view(np.float16).fill(token)
        self.start_barrier.notify_start()
        start_time = time.perf_counter()
        session.run(request.source, self._memory_slots[request.source], request.target)
        self.graph_seconds = time.perf_counter() - start_time
        if session.get_tensor(io.TOKEN_OUT).view(np.float16)[0, 0, 0, 0] != token:
            raise BackendError("the NPU did not finish its job")
        self._memory_slots[request.target] = ZERO_SLOT if request.clear_memory else request.target

    def get_reference(self, slot: int) -> NDArray[np.float16]:
        tensors = self._session.get_slot(slot)[0], self._session.get_slot(self._memory_slots[slot])[1]
        planes = np.concatenate(tensors).view(np.float16)
        return planes.transpose(0, 3, 1, 2).reshape(-1, *planes.shape[1:3])


def _write_tensor(integers: NDArray[Any], encoding: io.TensorEncoding, planes: Planes) -> None:
    np.add(integers, np.int16(encoding.zero_bits), out=planes)


def _read_tensor(planes: Planes, encoding: io.TensorEncoding, integers: NDArray[Any], label: str) -> None:
    """Raises `BackendError` for NaN and for fractions, whose bits lie outside the encoding's range."""
    zero = encoding.zero_bits
    if planes.min() < zero + encoding.low or planes.max() > zero + encoding.high:
        has_nan = np.isnan(planes.view(np.float16)).any()
        cause = "NaN" if has_nan else f"not integers from {encoding.low} to {encoding.high}"
        raise BackendError(f"the NPU returned {label} that are {cause}")
    np.subtract(planes, np.int16(zero), out=integers, casting="unsafe")
