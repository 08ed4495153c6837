"""The npu-resident back end: librknnrt with the reference slots in NPU memory, which are never copied."""

from ctypes import c_int16

import numpy as np

from mlvcd.codec.references import SLOT_COUNT
from mlvcd.errors import BackendError
from mlvcd.inference.npu.builds import Build
from mlvcd.inference.npu.interface import FEATURE_IN, FEATURE_OUT, MEMORY_IN, MEMORY_OUT
from mlvcd.inference.npu.librknnrt import FLOAT16, NC1HWC2, RknnContext, TensorAttribute, TensorMemory
from mlvcd.inference.npu.session import LANES, Planes

REFERENCE_NAMES = ((FEATURE_IN, FEATURE_OUT), (MEMORY_IN, MEMORY_OUT))


class ResidentSession:
    """Allocates all NPU memory once, because repeated allocation is reported to crash boards."""

    def __init__(self, build: Build, core_mask: int) -> None:
        self._context = RknnContext(build.content, core_mask)
        self._shapes = build.inputs | build.outputs
        self._attributes = {
            attribute.name.decode(): attribute for attribute in self._context.query_native_attributes()
        }
        for name, shape in self._shapes.items():
            _check_layout(name, self._attributes.get(name), shape)
        for input_name, output_name in REFERENCE_NAMES:
            if len({self._attributes[name].size_with_stride for name in (input_name, output_name)}) > 1:
                raise BackendError(f"the runtime gives {input_name} and {output_name} different sizes")
        self._slots = [[self._allocate(name) for _, name in REFERENCE_NAMES] for _ in range(SLOT_COUNT + 1)]
        self._tensors: dict[str, Planes] = {}
        self._input_memories: list[TensorMemory] = []  # only these two lists are synchronised for each job
        self._output_memories: list[TensorMemory] = []
        for name in self._shapes.keys() - {name for pair in REFERENCE_NAMES for name in pair}:
            memory, self._tensors[name] = self._allocate(name)
            self._context.bind(memory, self._attributes[name])
            (self._input_memories if name in build.inputs else self._output_memories).append(memory)

    def _allocate(self, name: str) -> tuple[TensorMemory, Planes]:
        channels, rows, columns = self._shapes[name]
        size = self._attributes[name].size_with_stride
        memory = self._context.allocate(size)
        values = np.frombuffer((c_int16 * (size // 2)).from_address(memory.address), np.int16)
        values.fill(0)
        self._context.sync_to_device(memory)
        # The compiler pads each plane to a multiple of four pixels.
        planes = values.reshape(channels // LANES, -1, LANES)[:, : rows * columns]
        return memory, planes.reshape(-1, rows, columns, LANES)

    def get_tensor(self, name: str) -> Planes:
        return self._tensors[name]

    def run(self, feature_slot: int, memory_slot: int, target: int) -> None:
        for index, source in enumerate((feature_slot, memory_slot)):
            for name, slot in zip(REFERENCE_NAMES[index], (source, target), strict=True):
                self._context.bind(self._slots[slot][index][0], self._attributes[name])
        for memory in self._input_memories:
            self._context.sync_to_device(memory)
        self._context.run()
        for memory in self._output_memories:
            self._context.sync_from_device(memory)

    def get_slot(self, slot: int) -> tuple[Planes, Planes]:
        for allocation, _ in self._slots[slot]:
            self._context.sync_from_device(allocation)
        (_, feature), (_, memory) = self._slots[slot]
        return feature, memory


def _check_layout(name: str, attribute: TensorAttribute | None, shape: tuple[int, int, int]) -> None:
    if attribute is None:
        raise BackendError(f"the runtime finds no tensor {name} in the build")
    channels, rows, columns = shape
    plane_size, remainder = divmod(attribute.size_with_stride, 2 * channels)
    dims = attribute.dims[: attribute.rank]
    # For a 1x1 tensor, all formats have the same bytes.
    is_native = (attribute.format == NC1HWC2 and dims[2:] == [rows, columns, LANES]) or plane_size == 1
    if attribute.type != FLOAT16 or not is_native or remainder or plane_size < rows * columns:
        raise BackendError(
            f"the runtime gives {name} an unknown layout: format {attribute.format}, type {attribute.type}, "
            f"dimensions {dims}, {attribute.size_with_stride} bytes"
        )
