"""The two NPU back ends, and the creation of a network on them. To start quickly, it imports no ONNX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mlvcd.codec.bands import split_into_bands
from mlvcd.inference.banded_network import BandedNetwork, Engine, TensorShapes
from mlvcd.inference.npu.builds import Build
from mlvcd.inference.npu.engine import NpuEngine
from mlvcd.inference.npu.lite import LiteSession
from mlvcd.inference.npu.resident import ResidentSession
from mlvcd.inference.npu.session import NpuSession
from mlvcd.units.size import Size

# Fastest first. Both use librknnrt; npu-lite also copies the references for each frame.
NPU_BACKENDS: dict[str, Callable[[Build, int], NpuSession]] = {
    "npu-resident": ResidentSession,
    "npu-lite": LiteSession,
}

CORE_COUNT, ANY_IDLE_CORE = 3, 0
PIXELS_PER_CORE = 1280 * 240


def get_default_bands(size: Size) -> int:
    """The fewest bands that keep each core's load within that at 720p, since each band costs bit rate."""
    return min(CORE_COUNT, -(-size.width * size.height // PIXELS_PER_CORE))


@dataclass(frozen=True)
class NetworkSpec:
    """The picklable inputs from which a network on the NPU is created."""

    size: Size
    builds: list[Build]  # one for each band
    shapes: list[TensorShapes]
    rows: Mapping[str, NDArray[Any]]

    def create_network(self, backend: str) -> BandedNetwork:
        band_count = len(self.builds)
        engines: list[Engine] = []
        for index, build in enumerate(self.builds):
            session = NPU_BACKENDS[backend](
                build, 1 << index if 1 < band_count <= CORE_COUNT else ANY_IDLE_CORE
            )
            engines.append(NpuEngine(session, self.rows, build.inputs))
        return BandedNetwork(engines, split_into_bands(self.size, band_count), self.shapes, is_parallel=True)
