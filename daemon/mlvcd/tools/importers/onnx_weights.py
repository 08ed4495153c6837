"""Extracts the weights from Microsoft's ONNX graphs, each of which is exported for one picture size.

The exporter's node names are not stable. A layer is identified by its weight shape and its depth: the maximum
number of convolutions on any path to the layer from a graph input.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, numpy_helper

from mlvcd.codec.references import QUALITY_ROWS
from mlvcd.errors import ModelError
from mlvcd.model.mlvc.build import GAINS, build_graphs
from mlvcd.model.mlvc.folding import Weights, fold_weights, set_layer
from mlvcd.model.mlvc.layout import Variant, get_checkpoint_shapes

PASS_THROUGH_OPS = ("Cast", "Identity", "Transpose")  # these preserve the channel order


def _get_attribute(node: NodeProto, name: str) -> Any:
    return next((onnx.helper.get_attribute_value(item) for item in node.attribute if item.name == name), None)


class _OnnxGraphIndex:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.nodes = list(model.graph.node)
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.depths: dict[str, int] = defaultdict(int)
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self.producers = {name: node for node in self.nodes for name in node.output}
        for node in self.nodes:
            if node.op_type == "Constant":
                self.constants[node.output[0]] = _get_attribute(node, "value")
            elif node.op_type in ("Cast", "Identity") and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
            depth = max((self.depths[name] for name in node.input if node.op_type != "Shape"), default=0)
            self.depths.update(dict.fromkeys(node.output, depth + (node.op_type == "Conv")))
            for name in node.input:
                self.consumers[name].append(node)

    def get_constant(self, name: str) -> NDArray[np.float64]:
        return numpy_helper.to_array(self.constants[name]).astype(np.float64)

    @cached_property
    def convolutions(self) -> dict[tuple[int, tuple[int, ...]], list[NodeProto]]:
        """The Conv nodes, by depth and weight shape."""
        nodes = defaultdict(list)
        for node in self.nodes:
            if node.op_type == "Conv" and node.input[1] in self.constants:
                nodes[self.depths[node.output[0]], tuple(self.constants[node.input[1]].dims)].append(node)
        return nodes

    def find_consumer(self, node: NodeProto, op_type: str, *skipped_ops: str) -> NodeProto | None:
        """Search downstream of `node`, through `PASS_THROUGH_OPS` and `skipped_ops`."""
        for consumer in self.consumers[node.output[0]]:
            if consumer.op_type == op_type:
                return consumer
            is_skipped = consumer.op_type in PASS_THROUGH_OPS + skipped_ops
            if is_skipped and (result := self.find_consumer(consumer, op_type, *skipped_ops)):
                return result
        return None

    def get_producer_op(self, node: NodeProto) -> str | None:
        producer = self.producers.get(node.input[0])
        if producer is None:
            return None
        return self.get_producer_op(producer) if producer.op_type in PASS_THROUGH_OPS else producer.op_type

    def find_gain_tables(self, depth: int) -> Iterator[NDArray[np.float64]]:
        for node in self.nodes:
            if node.op_type == "Gather" and node.input[0] in self.constants:
                table = self.get_constant(node.input[0])
                product = self.find_consumer(node, "Mul", "Reshape", "Squeeze", "Unsqueeze")
                if product and table.shape[:1] == (QUALITY_ROWS,) and self.depths[product.output[0]] == depth:
                    yield table.reshape(QUALITY_ROWS, -1, 1, 1)


def _extract_conv(graph: _OnnxGraphIndex, node: NodeProto) -> list[NDArray[np.float64]]:
    """Return weight and bias in PyTorch's channel order, which the exporter permutes for ONNX's shuffles."""
    weight, bias = graph.get_constant(node.input[1]), graph.get_constant(node.input[2])
    shuffle = graph.find_consumer(node, "DepthToSpace", "Clip")
    if shuffle and _get_attribute(shuffle, "mode") != b"CRD":
        order = np.arange(len(bias)).reshape(_get_attribute(shuffle, "blocksize") ** 2, -1).T.ravel()
        weight, bias = weight[order], bias[order]
    if graph.get_producer_op(node) == "SpaceToDepth":
        weight = weight[:, np.arange(weight.shape[1]).reshape(-1, 3).T.ravel()]
    return [weight, bias]


def _extract_layer(
    graph: _OnnxGraphIndex, name: str, depth: int, shape: tuple[int, ...]
) -> list[NDArray[Any]]:
    nodes, halves = graph.convolutions[depth, shape], graph.convolutions[depth, (shape[0] // 2, *shape[1:])]
    if len(nodes) == 1:
        return _extract_conv(graph, nodes[0])
    if name.endswith(".ffn.0") and len(halves) == 2:
        gate_first = sorted(halves, key=lambda node: graph.find_consumer(node, "Mul") is not None)
        return list(map(np.concatenate, zip(*(_extract_conv(graph, x) for x in gate_first), strict=True)))
    raise ModelError(f"unexpected graph structure: layer {name} not found")


def extract_weights(variant: Variant, encoder: onnx.ModelProto, decoder: onnx.ModelProto) -> Weights:
    """Return the weights in their exported form, by matching each graph with a zero-weight template."""
    zeros = fold_weights(
        variant, {name: np.zeros(shape) for name, shape in get_checkpoint_shapes(variant).items()}
    )
    weights: Weights = {}
    for graph, model in zip(build_graphs(variant, zeros), (encoder, decoder), strict=True):
        template = _OnnxGraphIndex(onnx.load_model_from_string(graph.serialize("template")))
        exported = _OnnxGraphIndex(model)
        for node in template.nodes:
            layer, depth = node.name.rpartition("_")[0].removesuffix(".gate"), template.depths[node.output[0]]
            if node.op_type == "Conv" and f"{layer}.weight" in zeros:
                set_layer(
                    weights, layer, *_extract_layer(exported, layer, depth, zeros[f"{layer}.weight"].shape)
                )
            for gain in set(node.input) & set(GAINS):
                tables = [x for x in exported.find_gain_tables(depth) if x.shape == zeros[gain].shape]
                if not tables:
                    raise ModelError(f"unexpected graph structure: gain table {gain} not found")
                weights[gain] = tables[0]
    return weights
