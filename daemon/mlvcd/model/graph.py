"""Builds an ONNX graph, independent of the picture size, from a network written in `Ops`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from mlvcd.codec.blocks import CHANNELS
from mlvcd.codec.payload import MAX_SYMBOL

type Arrays = Mapping[str, NDArray[Any]]

OPSET, IR_VERSION = 17, 8


@dataclass(frozen=True)
class Value:
    graph: GraphBuilder
    name: str

    def __add__(self, other: Value) -> Value:
        return self.graph.add_node("Add", self, other)

    def __sub__(self, other: Value) -> Value:
        return self.graph.add_node("Sub", self, other)

    def __mul__(self, other: Value) -> Value:
        return self.graph.add_node("Mul", self, other)


def _to_onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class GraphBuilder:
    """Computes in float32. `used_weights` collects the names of the weights that the graph reads."""

    def __init__(self, weights: Arrays) -> None:
        self.weights = weights
        self.used_weights: set[str] = set()
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: dict[str, ValueInfoProto] = {}
        self._outputs: list[ValueInfoProto] = []

    def add_input(self, name: str, channels: int, scale: int, dtype: DTypeLike = np.float32) -> Value:
        """Add an input at 1/`scale` of the padded picture's size."""
        shape: list[int | str] = [1, channels, f"height/{scale}", f"width/{scale}"]
        self._inputs[name] = helper.make_tensor_value_info(name, _to_onnx_type(dtype), shape)
        return Value(self, name)

    def add_blocks_input(self, name: str) -> Value:
        shape: list[int | str] = [1, "height/8", "width/8", CHANNELS]
        self._inputs[name] = helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        return self.add_node("Transpose", Value(self, name), perm=[0, 3, 1, 2])

    def add_blocks_output(self, name: str, x: Value) -> None:
        self.add_output(name, self.add_node("Transpose", x, perm=[0, 2, 3, 1]))

    def add_output(self, name: str, x: Value, dtype: DTypeLike = np.float32) -> None:
        """Make `x` an output. This renames the tensor, so `x` must not be used afterwards."""
        for node in self._nodes:  # an Identity node would copy the tensor
            for names in (node.input, node.output):
                names[:] = [name if other == x.name else other for other in names]
        self._outputs.append(helper.make_tensor_value_info(name, _to_onnx_type(dtype), [1, None, None, None]))

    def serialize(self, name: str) -> bytes:
        graph = helper.make_graph(self._nodes, name, [*self._inputs.values()], self._outputs, self._constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return bytes(model.SerializeToString())

    def add_node(self, op_type: str, *inputs: Value, label: str = "", **attributes: Any) -> Value:
        name = f"{label or op_type}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, [x.name for x in inputs], [name], name, **attributes))
        return Value(self, name)

    def add_constant(self, value: object, dtype: DTypeLike = np.float32) -> Value:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return Value(self, name)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return self.add_node("Cast", x, to=_to_onnx_type(dtype))

    def _add_weights(self, layer: str) -> list[Value]:
        """Add the layer's weight and bias in their stored type, mostly fp16. The runtime casts on load."""
        names = [name for name in (f"{layer}.weight", f"{layer}.bias") if name in self.weights]
        self.used_weights.update(names)
        arrays = [self.weights[name] for name in names]
        return [self.cast(self.add_constant(array, array.dtype), np.float32) for array in arrays]

    def conv(self, layer: str, x: Value, stride: int = 1) -> Value:
        """An even kernel's stride is its size. A weight with one input channel makes the layer depthwise."""
        out_channels, in_channels, _, side = self.weights[f"{layer}.weight"].shape
        geometry = {"strides": [stride if side % 2 else side] * 2, "pads": [1 if side == 3 else 0] * 4}
        groups = {"group": out_channels} if in_channels == 1 else {}
        return self.add_node("Conv", x, *self._add_weights(layer), label=layer, **geometry, **groups)

    def conv_replicate(self, layer: str, x: Value) -> Value:
        x = self.add_node("Pad", x, self._add_ints(0, 0, 1, 1, 0, 0, 1, 1), mode="edge")
        return self.add_node("Conv", x, *self._add_weights(layer), label=layer, strides=[1, 1], pads=[0] * 4)

    def conv_transpose(self, layer: str, x: Value) -> Value:
        side = self.weights[f"{layer}.weight"].shape[-1]
        return self.add_node("ConvTranspose", x, *self._add_weights(layer), label=layer, strides=[side] * 2)

    def get_gain(self, gain: str) -> Value:
        self.used_weights.add(f"q.{gain}")
        shape = [1, self.weights[f"q.{gain}"].shape[1], 1, 1]
        self._inputs[gain] = helper.make_tensor_value_info(gain, TensorProto.FLOAT, shape)
        return Value(self, gain)

    def upsample(self, x: Value) -> Value:
        no_roi = Value(self, "")
        scales = self.add_constant([1, 1, 2, 2])
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.add_node("Resize", x, no_roi, scales, mode="nearest", label="double", **nearest)

    def quantize(self, x: Value) -> Value:
        return self.add_node("Round", self.clip(x, -MAX_SYMBOL, MAX_SYMBOL))

    def relu(self, x: Value) -> Value:
        return self.add_node("Relu", x)

    def clip(self, x: Value, low: float = -1, high: float = 1) -> Value:
        return self.add_node("Clip", x, self.add_constant(low), self.add_constant(high))

    def abs(self, x: Value) -> Value:
        return self.add_node("Abs", x)

    def slice_channels(self, x: Value, start: int, stop: int) -> Value:
        return self.add_node("Slice", x, *(self.add_constant([n], np.int64) for n in (start, stop, 1)))

    def concat(self, first: Value, second: Value) -> Value:
        return self.add_node("Concat", first, second, axis=1)

    def pixel_shuffle(self, x: Value, factor: int) -> Value:
        """PyTorch's pixel shuffle."""
        return self.add_node("DepthToSpace", x, blocksize=factor, mode="CRD")

    # The following operators depend on the picture size, and fold into constants once it is fixed.

    def _add_ints(self, *numbers: int) -> Value:
        return self.add_constant(numbers, np.int64)

    def _get_size(self, x: Value) -> Value:
        return self.add_node("Shape", x, start=2)

    def pad_to_multiple(self, x: Value, multiple: int) -> Value:
        """Replicate the right and bottom edges up to a size that is divisible by `multiple`."""
        padding = self.add_node("Mod", self.add_node("Neg", self._get_size(x)), self._add_ints(multiple))
        pads = self.add_node("Concat", self._add_ints(*[0] * 6), padding, axis=0)
        return self.add_node("Pad", x, pads, mode="edge")

    def crop(self, x: Value, like: Value) -> Value:
        return self.add_node("Slice", x, self._add_ints(0, 0), self._get_size(like), self._add_ints(2, 3))

    def make_checkerboard(self, like: Value) -> tuple[Value, Value]:
        """Return the masks of the positions where row + column is even, and where it is odd."""
        zero, one = self.add_constant(0, np.int64), self.add_constant(1, np.int64)
        rows, columns = (
            self.add_node("Range", zero, self.add_node("Gather", self._get_size(like), axis), one)
            for axis in (zero, one)
        )
        sums = self.add_node("Reshape", rows, self._add_ints(1, 1, -1, 1)) + columns
        odd = self.add_node("Mod", sums, self._add_ints(2))
        return self.cast(one - odd, np.float32), self.cast(odd, np.float32)
