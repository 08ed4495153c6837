"""Converts a package's graph to the inputs and outputs of `inference.npu.interface`, and optimizes it."""

import numpy as np
from onnx.shape_inference import InferenceError

from mlvcd.errors import ModelError
from mlvcd.inference.cpu import get_free_dimensions
from mlvcd.inference.npu import interface as io
from mlvcd.model.package import Model, Role
from mlvcd.tools.npu_compiler.layers import Layer, LayerGraph, conv, pointwise, read_onnx, write_onnx
from mlvcd.tools.npu_compiler.replacements import REPLACEMENTS
from mlvcd.tools.npu_compiler.rewrites import RULES, identity, optimize_graph
from mlvcd.units.size import Size


def lower_model(model: Model, role: Role, size: Size) -> bytes:
    """The ONNX graph to compile for one band of `size`."""
    try:
        return _lower_graph(model, role, size)
    except (LookupError, ValueError, InferenceError) as error:  # a package may hold any graph
        raise ModelError(f"the {role} of model {model} cannot be rewritten for the NPU: {error!r}") from None


def _lower_graph(model: Model, role: Role, size: Size) -> bytes:
    graph = read_onnx(model.get_graph(role), get_free_dimensions(size))
    _split_reference(graph)
    optimize_graph(graph, REPLACEMENTS)
    if role == "encoder":
        _lower_pixel_input(graph)
    else:
        _lower_pixel_output(graph)
    for name in model.create_payload_coder(size).shapes:
        (_lower_symbol_output if role == "encoder" else _lower_symbol_input)(graph, name)
    _echo_token(graph, graph.outputs[io.FEATURE_OUT if role == "encoder" else io.PICTURE_OUT])
    optimize_graph(graph, RULES)
    return write_onnx(graph)


def _require_op(layer: Layer, op: str) -> Layer:
    if layer.op != op:
        raise ValueError(f"expected a {op} layer, found {layer.op}")
    return layer


def _split_reference(graph: LayerGraph) -> None:
    reference, concat = (
        graph.get_inputs()[io.FEATURE_IN],
        _require_op(graph.outputs[io.FEATURE_OUT], "Concat"),
    )
    feature, memory = concat.inputs
    parts = {
        0: Layer("Input", [], feature.shape, io.FEATURE_IN),
        feature.shape[0]: Layer("Input", [], memory.shape, io.MEMORY_IN),
    }
    graph.outputs |= {io.FEATURE_OUT: feature, io.MEMORY_OUT: memory}
    if feature.op == "Clip":
        # Move the final Clip to the start of the next frame. The compiler cannot fuse it at the end, nor fuse
        # an Add of a graph input; with the Clip in front of that Add, the graph has one layer fewer.
        graph.outputs[io.FEATURE_OUT], *bounds = feature.inputs
        parts[0] = pointwise("Clip", parts[0], *bounds)
    for layer in graph.sort_layers():
        if layer.op == "Slice" and layer.inputs[0] in (reference, concat):
            start = int(layer.inputs[1].values[0])
            layer.replace_with(parts[start] if layer.inputs[0] is reference else memory if start else feature)


def _lower_pixel_input(graph: LayerGraph) -> None:
    encoding = io.PIXELS_IN
    for user in graph.get_users()[graph.get_inputs()[io.PICTURE_IN]]:
        x, weight, bias = _require_op(user, "Conv").inputs
        # Round to fp16 first, so that the bias cancels the offset for the exact weights that the NPU uses.
        scaled = (weight.values / encoding.step).astype(np.float16).astype(np.float64)
        midpoint = (encoding.low + encoding.high) / 2
        midpoint_output = bias.values + weight.values.sum((1, 2, 3)) * midpoint
        offset = scaled.sum((1, 2, 3)) * (encoding.zero + midpoint * encoding.step)
        user.replace_with(conv(x, scaled, midpoint_output - offset, user.name))


def _encode_output(x: Layer, encoding: io.TensorEncoding) -> Layer:
    """A convolution adds its bias in float32, so the only rounding is to an integer."""
    source, weight, bias = _require_op(x, "Conv").inputs
    shifted = conv(source, weight.values, bias.values + encoding.zero, x.name, **x.attributes)
    return pointwise("Clip", shifted, encoding.zero + encoding.low, encoding.zero + encoding.high)


def _lower_pixel_output(graph: LayerGraph) -> None:
    graph.outputs[io.PICTURE_OUT] = _encode_output(graph.outputs[io.PICTURE_OUT], io.PIXELS_OUT)


def _lower_symbol_output(graph: LayerGraph, name: str) -> None:
    """Replace Round, which runs on the CPU. The host and the reconstruction read the same tensor."""
    rounded = _require_op(graph.outputs[name], "Round")
    unclipped = _require_op(rounded.inputs[0], "Clip").inputs[0]
    graph.outputs[name] = _encode_output(identity(unclipped), io.SYMBOLS)
    rounded.replace_with(pointwise("Add", graph.outputs[name], -io.SYMBOLS.zero))


def _echo_token(graph: LayerGraph, last: Layer) -> None:
    """Add a tiny multiple of `last` to the token, so that the echo is written only if the whole job has run.

    fp16 rounds the addend away. The compiler would eliminate zero weights, and splits any stride above 4.
    """
    addend = conv(last, np.eye(16, last.shape[0])[..., None, None] / 2**14, name=io.TOKEN_IN, strides=[4, 4])
    graph.outputs[io.TOKEN_OUT] = pointwise("Add", addend, Layer("Input", [], (16, 1, 1), io.TOKEN_IN))


def _lower_symbol_input(graph: LayerGraph, name: str) -> None:
    symbols = graph.get_inputs()[name]
    symbols.replace_with(pointwise("Add", Layer("Input", [], symbols.shape, name), -io.SYMBOLS.zero))
