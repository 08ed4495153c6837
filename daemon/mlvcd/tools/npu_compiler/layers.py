"""A mutable layer graph for rewriting, with conversion from and to ONNX."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from mlvcd.model.graph import IR_VERSION, OPSET

type Floats = NDArray[np.float64]
type Shape = tuple[int, int, int]  # channels, rows, columns

CONVOLUTION_OPS = ("Conv", "ConvTranspose")
# The host performs these operators, or the NPU does not need them.
DROPPED_OPS = ("Cast", "Transpose")
INDEXING_OPS = ("Slice", "Reshape", "Pad")  # all inputs but the first are int64


@dataclass(eq=False)
class Layer:
    """`op` is an ONNX operator, `Input`, `Constant` or `Absent`. The NPU computes in fp16 throughout."""

    op: str
    inputs: list[Layer]
    shape: Shape
    name: str = ""
    values: Floats = field(default_factory=lambda: np.zeros(0))  # of a Constant
    attributes: dict[str, Any] = field(default_factory=dict)

    def replace_with(self, other: Layer) -> None:
        """Overwrite this layer with `other`, so that all its users use the new operation."""
        self.__dict__.update(other.__dict__)


ABSENT = Layer("Absent", [], (1, 1, 1))  # an omitted optional input


def constant(values: object) -> Layer:
    return Layer("Constant", [], (1, 1, 1), values=np.asarray(values, np.float64))


def pointwise(op: str, x: Layer, *others: Layer | float) -> Layer:
    operands = [other if isinstance(other, Layer) else constant(other) for other in others]
    return Layer(op, [x, *operands], x.shape, x.name)


def slice_channels(x: Layer, start: int, stop: int) -> Layer:
    bounds = [constant([n]) for n in (start, stop, 1)]
    return Layer("Slice", [x, *bounds], (stop - start, *x.shape[1:]), x.name)


def conv(x: Layer, weight: Floats, bias: Floats | float = 0, name: str = "", **attributes: Any) -> Layer:
    """The padding in `attributes` must preserve the spatial size, apart from the strides."""
    parameters = [constant(weight), constant(np.broadcast_to(bias, len(weight)))]
    stride_y, stride_x = attributes.get("strides", (1, 1))
    shape = len(weight), -(-x.shape[1] // stride_y), -(-x.shape[2] // stride_x)
    return Layer("Conv", [x, *parameters], shape, name or x.name, attributes=attributes)


@dataclass
class LayerGraph:
    outputs: dict[str, Layer]

    def sort_layers(self) -> list[Layer]:
        """The layers that the outputs depend on, in topological order."""
        ordered: dict[Layer, None] = {}

        def visit(layer: Layer) -> None:
            if layer not in ordered:
                for source in layer.inputs:
                    visit(source)
                ordered[layer] = None

        for output in self.outputs.values():
            visit(output)
        return list(ordered)

    def get_users(self) -> dict[Layer, list[Layer]]:
        """Maps each layer to its users. The host counts as a user of each output."""
        users = defaultdict(list)
        sinks = [Layer("Output", [output], output.shape) for output in self.outputs.values()]
        for layer in self.sort_layers() + sinks:
            for source in layer.inputs:
                users[source].append(layer)
        return users

    def get_inputs(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.sort_layers() if layer.op == "Input"}


def _fix_dimensions(model: onnx.ModelProto, sizes: dict[str, int]) -> None:
    """Set the symbolic dimensions to `sizes`, and constant-fold the nodes that depend only on shapes."""
    for tensor in model.graph.input:
        for dim in tensor.type.tensor_type.shape.dim:
            dim.dim_value = sizes[dim.dim_param] if dim.dim_param else dim.dim_value
    while any(node.op_type == "Shape" for node in model.graph.node):
        shapes, kept = dict(_infer_shapes(model)), []
        initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        folded: set[str] = set()
        for node in model.graph.node:
            if node.op_type == "Shape" and all(shapes.get(node.input[0], [0])):
                feed = {node.input[0]: np.broadcast_to(0.0, (1, *shapes[node.input[0]]))}
            elif folded & set(node.input) and initializers.keys() >= set(node.input):
                feed = {name: numpy_helper.to_array(initializers[name]) for name in node.input}
            else:
                kept.append(node)
                continue
            (name,), (result,) = node.output, ReferenceEvaluator(node).run(None, feed)
            initializers[name] = numpy_helper.from_array(np.asarray(result), name)
            model.graph.initializer.append(initializers[name])
            folded.add(name)
        if not folded:
            raise ValueError("tensor shapes cannot be inferred from the picture size")
        model.graph.ClearField("node")
        model.graph.node.extend(kept)


def _infer_shapes(model: onnx.ModelProto) -> Iterator[tuple[str, Shape]]:
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    for tensor in (*graph.input, *graph.value_info, *graph.output):
        dims = [dim.dim_value for dim in tensor.type.tensor_type.shape.dim]
        if len(dims) == 4:
            yield tensor.name, (dims[1], dims[2], dims[3])


def read_onnx(content: bytes, sizes: dict[str, int]) -> LayerGraph:
    """`sizes` sets the symbolic dimensions. Tensors become channels-first, and convolutions get a bias."""
    model = onnx.load_model_from_string(content)
    _fix_dimensions(model, sizes)
    shapes = dict(_infer_shapes(model))
    layers = {tensor.name: constant(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    layers |= {
        tensor.name: Layer("Input", [], shapes[tensor.name], tensor.name) for tensor in model.graph.input
    }
    for node in model.graph.node:
        inputs = [layers[name] if name else ABSENT for name in node.input]
        if len(node.output) != 1:
            raise ValueError(f"{node.op_type} has {len(node.output)} outputs, expected 1")
        (name,) = node.output
        if node.op_type in DROPPED_OPS:
            layers[name] = inputs[0]
            if inputs[0].op == "Input":
                inputs[0].shape = shapes[name]
            continue
        if node.op_type in CONVOLUTION_OPS and len(inputs) == 2:
            inputs.append(constant(np.zeros(shapes[name][0])))
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        label = node.name.rpartition("_")[0]
        label = inputs[0].name if label == node.op_type else label
        layers[name] = Layer(node.op_type, inputs, shapes[name], label, attributes=attributes)
    return LayerGraph({tensor.name: layers[tensor.name] for tensor in model.graph.output})


def write_onnx(graph: LayerGraph) -> bytes:
    names = {layer: name for name, layer in (graph.get_inputs() | graph.outputs).items()} | {ABSENT: ""}
    nodes, constants = [], []
    layers = graph.sort_layers()
    indexes = {x for layer in layers if layer.op in INDEXING_OPS for x in layer.inputs[1:]}
    for index, layer in enumerate(layers):
        label = f"{layer.name or layer.op}_{index}"
        name = names.setdefault(layer, label)
        if layer.op == "Constant":
            values = layer.values.astype(np.int64 if layer in indexes else np.float32)
            constants.append(numpy_helper.from_array(values, name))
        elif layer.op not in ("Input", "Absent"):
            sources = [names[source] for source in layer.inputs]
            nodes.append(helper.make_node(layer.op, sources, [name], label, **layer.attributes))
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, *layer.shape])
            for name, layer in tensors.items()
        ]
        for tensors in (graph.get_inputs(), graph.outputs)
    )
    proto = helper.make_graph(nodes, "npu", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", OPSET)]
    return bytes(helper.make_model(proto, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString())
