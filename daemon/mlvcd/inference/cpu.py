"""Runs a model's graphs on the CPU, with ONNX Runtime."""

import os
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlvcd.codec.bands import split_into_bands
from mlvcd.codec.blocks import create_blocks, pad_size
from mlvcd.codec.references import SLOT_COUNT, InferenceRequest
from mlvcd.errors import BackendError, describe_error
from mlvcd.inference.banded_network import BandedNetwork, Engine, InferenceStartBarrier, Tensors, TensorShapes
from mlvcd.media.picture import Pixels
from mlvcd.model.package import Model, Role
from mlvcd.units.size import Size

# ONNX Runtime reads this variable when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

SEVERITY_FATAL = 4  # errors are raised as exceptions, so they need no logging
ort.set_default_logger_severity(SEVERITY_FATAL)  # hides the warning that the sandbox forbids thread pinning


def get_free_dimensions(size: Size) -> dict[str, int]:
    """The values of the symbolic dimensions in a package's graphs, for pictures of `size`."""
    sides = pad_size(size)._asdict().items()
    return {f"{side}/{scale}": -(-pixels // scale) for side, pixels in sides for scale in (8, 16, 64, 128)}


def _get_default_threads() -> int:
    """0 means one thread for each core."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() else 0


def create_onnx_session(graph: bytes, size: Size, threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = SEVERITY_FATAL
    options.intra_op_num_threads = threads or _get_default_threads()
    options.enable_mem_pattern = False  # it costs 60 MB more at 720p, and is no faster
    # Workers would otherwise spin between frames, on the cores that capture and entropy coding need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in get_free_dimensions(size).items():
        options.add_free_dimension_override_by_name(name, value)
    return ort.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=False)


def create_cpu_network(
    model: Model, role: Role, size: Size, band_count: int = 1, threads: int = 0
) -> BandedNetwork:
    """The `band_count` bands run sequentially, each on all `threads`."""
    bands, graph = split_into_bands(size, band_count), model.get_graph(role)
    shapes = model.get_band_shapes(size, band_count)
    try:
        sessions = {size: create_onnx_session(graph, size, threads) for size in {band.size for band in bands}}
        engines: list[Engine] = [
            CpuEngine(model, sessions[b.size], b.size, shape) for b, shape in zip(bands, shapes, strict=True)
        ]
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise BackendError(f"cannot load model {model}: {describe_error(error)}") from None
    return BandedNetwork(engines, bands, shapes, is_parallel=False)


class CpuEngine:
    """Allocates and binds all buffers once, so that a frame allocates none."""

    def __init__(self, model: Model, session: Any, size: Size, shapes: TensorShapes) -> None:
        self.graph_seconds = 0.0
        self.start_barrier = InferenceStartBarrier()
        self._model = model
        self._session = session
        self._pixels = np.zeros(create_blocks(size).shape, np.float32)
        self._symbols = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        self._rows = {name: np.zeros((rows.shape[1], 1, 1), np.float32) for name, rows in model.rows.items()}
        slot_shape = (model.manifest.reference_channels, *self._pixels.shape[:2])
        self._slots = [np.zeros(slot_shape, np.float16) for _ in range(SLOT_COUNT + 1)]
        buffers = {"x": self._pixels, "x_hat": self._pixels, **self._rows, **self._symbols}
        self._bindings = {
            (source, target): self._create_binding({**buffers, "ref_feature": slot_in, "feature": slot_out})
            for source, slot_in in enumerate(self._slots)
            for target, slot_out in enumerate(self._slots[:SLOT_COUNT])
            if source != target
        }

    def _create_binding(self, buffers: dict[str, NDArray[Any]]) -> Any:
        binding = self._session.io_binding()
        for tensors, bind in (
            (self._session.get_inputs(), binding.bind_input),
            (self._session.get_outputs(), binding.bind_output),
        ):
            for tensor in tensors:
                buffer = buffers[tensor.name]
                bind(tensor.name, "cpu", 0, buffer.dtype, (1, *buffer.shape), buffer.ctypes.data)
        return binding

    def encode(self, request: InferenceRequest, blocks: Pixels, symbols: Tensors) -> None:
        np.copyto(self._pixels, blocks)
        self._run_graph(request)
        for name, tensor in symbols.items():
            _cast_to_integers(self._symbols[name], tensor)

    def decode(self, request: InferenceRequest, symbols: Tensors, blocks: Pixels) -> None:
        for name, tensor in symbols.items():
            np.copyto(self._symbols[name], tensor)
        self._run_graph(request)
        np.rint(self._pixels.clip(0, 255, out=self._pixels), out=self._pixels)
        _cast_to_integers(self._pixels, blocks)

    def get_reference(self, slot: int) -> NDArray[np.float16]:
        return self._slots[slot]

    def _run_graph(self, request: InferenceRequest) -> None:
        for name, row in self._rows.items():
            row[:, 0, 0] = self._model.rows[name][request.get_row(name)]
        self.start_barrier.notify_start()
        start_time = time.perf_counter()
        try:
            self._session.run_with_iobinding(self._bindings[request.source, request.target])
        except Exception as error:
            raise BackendError(f"inference failed: {describe_error(error)}") from None
        self.graph_seconds = time.perf_counter() - start_time
        if request.clear_memory:
            manifest = self._model.manifest
            self._slots[request.target][manifest.reference_channels - manifest.memory_channels :] = 0


def _cast_to_integers(floats: NDArray[np.float32], integers: NDArray[Any]) -> None:
    try:
        with np.errstate(invalid="raise"):
            np.copyto(integers, floats, "unsafe")
    except FloatingPointError:
        raise BackendError("inference produced NaN or out-of-range values") from None
