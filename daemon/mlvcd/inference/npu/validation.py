"""Validates an NPU back end against the CPU before it is used.

The NPU codes a few frames that use every reference slot. The CPU decodes each frame from the same symbols and
source reference, and must produce the same reference. This shows that recordings decode on other machines.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlvcd.codec.bands import split_into_bands
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.gop import KEYFRAME, MARK, RECOVERY
from mlvcd.codec.references import InferenceRequest, ReferenceBuffer
from mlvcd.errors import BackendError
from mlvcd.inference.banded_network import BandedNetwork
from mlvcd.inference.cpu import create_cpu_network
from mlvcd.inference.npu.probe import ProbeFrame, run_probe
from mlvcd.inference.npu.runtimes import NetworkSpec
from mlvcd.media.picture import Picture, Pixels
from mlvcd.model.package import Model, Role
from mlvcd.units.limits import DEFAULT_Q
from mlvcd.units.size import Size

FRAME_FLAGS = (KEYFRAME, MARK, 0, 0, RECOVERY)
# For these three limits, fp16 rounding alone gives 0.004, one level, and a ratio below 0.01.
MAX_REFERENCE_ERROR = 0.04
MAX_PIXEL_ERROR = 4
MAX_SYMBOL_MISMATCH_RATIO = 0.2
NOMINAL_REFERENCE_PEAK = 6  # of dash; MAX_REFERENCE_ERROR scales with any higher peak


class ValidationResult(NamedTuple):
    runtime_version: str
    driver_version: str
    frame_seconds: float  # of the fastest frame
    max_error: float  # absolute, against the CPU's reference

    def __str__(self) -> str:
        versions = f"runtime {self.runtime_version}, driver {self.driver_version}"
        return f"output matches the CPU's within {self.max_error:.2g} ({versions})"


def validate_backend(model: Model, role: Role, spec: NetworkSpec, backend: str) -> ValidationResult:
    """Raises `BackendError` if `backend` fails, or if its output differs from the CPU's."""
    band_count = len(spec.builds)
    frames = list(_generate_frames(model, role, spec.size, band_count))
    frames, runtime, driver = run_probe(spec, backend, frames)
    cpu = create_cpu_network(model, "decoder", spec.size, band_count)
    bands = [_BandComparison(cpu, index, frames) for index in range(band_count)]
    # Bands of equal size get equal input, so the CPU usually has to decode only one of them.
    distinct = [band for index, band in enumerate(bands) if not any(map(band.is_duplicate_of, bands[:index]))]
    error = max(band.compare_decoding(role) for band in distinct)
    if role == "encoder":
        bands[0].compare_encoding(model)
    return ValidationResult(runtime, driver, min(frame.elapsed_seconds for frame in frames), error)


def _generate_frames(model: Model, role: Role, size: Size, band_count: int) -> Iterator[ProbeFrame]:
    references, bands = ReferenceBuffer(model.get_quality_offsets()), split_into_bands(size, band_count)
    for index, flags in enumerate(FRAME_FLAGS):
        request = references.create_request(flags, DEFAULT_Q)
        references.commit(flags, request)
        blocks, symbols = create_blocks(size), model.create_payload_coder(size, band_count).create_symbols()
        if role == "encoder":
            chirp = _render_chirp(bands[0].size, index)
            np.concatenate([chirp[: band.size.height // 8] for band in bands], out=blocks)
        else:
            symbols[index :: 97 + index], symbols[index :: 89 - index] = 1, -1
        arguments = request.source, request.target, request.quality_row, request.key_row, request.clear_memory
        yield ProbeFrame(arguments, blocks, symbols, [])


def _render_chirp(size: Size, index: int) -> Pixels:
    """A non-repeating chirp pattern that moves with the frame `index`."""
    x = np.arange(size.width, dtype=np.float32) + 3 * index
    y = np.arange(size.height, dtype=np.float32) - 2 * index
    chirp = np.outer(np.sin(y**2 / 9000 + y / 7), np.cos(x**2 / 60000 + x / 5))
    luma = (128 + 90 * chirp).astype(np.uint8)
    blocks = create_blocks(size)
    BlockSplitter(size).split_picture(
        Picture(luma, luma[::2, ::2] // 2 + 64, luma[::-2, ::2] // 2 + 64), blocks
    )
    return blocks


class _BandComparison:
    """Compares one band of the probe's frames with the CPU."""

    def __init__(self, cpu: BandedNetwork, index: int, frames: list[ProbeFrame]) -> None:
        self._size, self._name = cpu.bands[index].size, f"band {index + 1}"
        self._engine = cpu.engines[index]
        self._requests = [InferenceRequest(*frame.request_arguments) for frame in frames]
        self._views = [cpu.get_band_views(index, frame.blocks, frame.symbols) for frame in frames]
        self._references = [frame.references[index] for frame in frames]

    def is_duplicate_of(self, other: _BandComparison) -> bool:
        def iterate_arrays(band: _BandComparison) -> Iterator[NDArray[Any]]:
            for (blocks, symbols), reference in zip(band._views, band._references, strict=True):
                yield blocks
                yield reference.view(np.int16)
                yield from symbols.values()

        return all(map(np.array_equal, iterate_arrays(self), iterate_arrays(other), strict=True))

    def compare_decoding(self, role: Role) -> float:
        """Returns the maximum reference error."""
        blocks, max_error = create_blocks(self._size), 0.0
        frames = zip(self._requests, self._views, self._references, strict=True)
        for index, (request, (npu_blocks, symbols), actual) in enumerate(frames):
            location = f"in frame {index} of {self._name}"
            self._engine.decode(request, symbols, blocks)
            expected = self._engine.get_reference(request.target)
            error = float(np.abs(np.subtract(expected, actual, dtype=np.float32)).max())
            scale = max(1, float(np.abs(expected).max()) / NOMINAL_REFERENCE_PEAK)
            if not error <= MAX_REFERENCE_ERROR * scale:
                raise BackendError(f"the reference differs from the CPU's by {error:.2g}, {location}")
            if role == "decoder":
                pixel_error = np.abs(np.subtract(blocks, npu_blocks, dtype=np.int16)).max()
                if pixel_error > MAX_PIXEL_ERROR:
                    raise BackendError(f"the picture differs from the CPU's by {pixel_error}, {location}")
            expected[:] = actual  # so that rounding errors do not accumulate
            max_error = max(max_error, error)
        return max_error

    def compare_encoding(self, model: Model) -> None:
        """The last frame's symbols must equal the CPU's, except for the few that rounding changes."""
        request, (blocks, actual) = self._requests[-1], self._views[-1]
        (encoder,) = create_cpu_network(model, "encoder", self._size).engines
        encoder.get_reference(request.source)[:] = self._engine.get_reference(request.source)
        expected = {name: np.zeros_like(tensor) for name, tensor in actual.items()}
        encoder.encode(request, blocks, expected)
        mismatch_count = sum(np.count_nonzero(expected[name] != actual[name]) for name in expected)
        nonzero_count = sum(map(np.count_nonzero, expected.values()))
        if mismatch_count > MAX_SYMBOL_MISMATCH_RATIO * nonzero_count:
            raise BackendError(f"{mismatch_count} symbols differ from the CPU's ({nonzero_count} non-zero)")
