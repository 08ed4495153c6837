"""Rewrites that preserve a graph's function and reduce its cost on the NPU.

A convolution is bound by its multiplications, with input channels rounded up to 32, or by memory traffic.
The compiler fuses a convolution with a Clip, or with a Relu and an Add or a Mul. Every other operator is one
more pass through memory. A rule belongs here only if it removes memory traffic or multiplications.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mlvcd.tools.npu_compiler.layers import (
    Floats,
    Layer,
    LayerGraph,
    constant,
    conv,
    pointwise,
    slice_channels,
)

type Users = dict[Layer, list[Layer]]
type Rule = Callable[[Layer, Users], Layer | None]
"""Returns the layer's replacement, or None if the rule does not apply."""

CHANNEL_GROUP = 32
MAX_SMALL_WEIGHTS = 96 * 80  # a convolution with at most this many weights is memory-bound


def identity(x: Layer, sign: float = 1, bias: float = 0) -> Layer:
    return conv(x, sign * np.eye(x.shape[0])[..., None, None], bias)


def get_weight(layer: Layer) -> Floats:
    return layer.inputs[1].values


def get_bias(layer: Layer) -> Floats:
    return layer.inputs[2].values


def copy_conv(layer: Layer, x: Layer, weight: Floats, bias: Floats) -> Layer:
    return replace(layer, inputs=[x, constant(weight), constant(bias)])


def _negate_conv(layer: Layer, offset: float = 0) -> Layer:
    return copy_conv(layer, layer.inputs[0], -get_weight(layer), offset - get_bias(layer))


def is_single_use(layer: Layer, op: str, users: Users) -> bool:
    return layer.op == op and len(users[layer]) == 1


def is_1x1(layer: Layer) -> bool:
    return layer.op == "Conv" and get_weight(layer).shape[2:] == (1, 1)


def duplicate_small_conv(layer: Layer, users: Users) -> Layer | None:
    """Recomputing a small convolution for each user is cheaper than storing it, if each fuses with it."""
    for index, source in enumerate(layer.inputs):
        if (
            is_1x1(source)
            and get_weight(source).size <= MAX_SMALL_WEIGHTS
            and len(users[source]) > 1
            and all(other.op in ("Add", "Sub", "Clip") for other in users[source])
        ):
            return replace(layer, inputs=[*layer.inputs[:index], replace(source), *layer.inputs[index + 1 :]])
    return None


def replace_sub_with_add(layer: Layer, users: Users) -> Layer | None:
    """conv(x) - y = -(-conv(x) + y), since Add fuses and Sub does not."""
    if layer.op == "Sub" and is_single_use(layer.inputs[0], "Conv", users):
        return pointwise("Neg", pointwise("Add", _negate_conv(layer.inputs[0]), layer.inputs[1]))
    return None


def propagate_negation(layer: Layer, users: Users) -> Layer | None:
    """Move a Neg through a Mul, and fold it into the next convolution's weights."""
    if layer.op in ("Mul", "Conv") and layer.inputs[0].op == "Neg":
        (x,) = layer.inputs[0].inputs
        if layer.op == "Conv":
            return copy_conv(layer, x, -get_weight(layer), get_bias(layer))
        return pointwise("Neg", pointwise("Mul", x, layer.inputs[1]))
    return None


def replace_clip_gate(layer: Layer, users: Users) -> Layer | None:
    """clip(a + b, 0, 1) * y = relu(1 - relu(1 - a - b)) * y, in which both Relus fuse."""
    if layer.op == "Mul" and is_single_use(gate := layer.inputs[1], "Clip", users) and len(gate.inputs) == 3:
        add, low, high = gate.inputs
        if low.values == 0 and add.op == "Add" and all(is_single_use(x, "Conv", users) for x in add.inputs):
            first, second = add.inputs
            limit = float(high.values)
            deficit = pointwise("Relu", pointwise("Add", _negate_conv(first, limit), _negate_conv(second)))
            return pointwise("Mul", pointwise("Relu", identity(deficit, -1, limit)), layer.inputs[0])
    return None


def fold_residual_branch(layer: Layer, users: Users) -> Layer | None:
    """narrow(x + wide(y)) = narrow(x) + (narrow ∘ wide)(y), so that the wide sum is never stored."""
    if is_1x1(layer) and is_single_use(add := layer.inputs[0], "Add", users):
        x, branch = add.inputs
        if 4 * layer.shape[0] <= x.shape[0] and is_1x1(branch) and len(users[branch]) == 1:
            narrow = get_weight(layer)[..., 0, 0]
            weight = np.tensordot(narrow, get_weight(branch), 1)
            composed = conv(branch.inputs[0], weight, narrow @ get_bias(branch), branch.name)
            return pointwise("Add", copy_conv(layer, x, get_weight(layer), get_bias(layer)), composed)
    return None


def fold_offset(layer: Layer, users: Users) -> Layer | None:
    """conv(x + c) = conv(x) + c * sum(weights), where c is the offset of the symbol encoding."""
    if (
        is_1x1(layer)
        and is_single_use(shifted := layer.inputs[0], "Add", users)
        and shifted.inputs[1].op == "Constant"
    ):
        # At this precision the sums for zero symbols are exact in float32, so a static scene does not drift.
        weight = np.round(get_weight(layer) * 2**20) / 2**20
        x, offset = shifted.inputs
        return copy_conv(layer, x, weight, get_bias(layer) + weight.sum((1, 2, 3)) * offset.values)
    return None


def split_unaligned_channels(layer: Layer, users: Users) -> Layer | None:
    """80 channels cost as much as 96. Split them into 64 and 16 for pairing, unless that breaks a fusion."""
    if layer.op != "Conv" or get_weight(layer).shape[2:] != (3, 3) or len(users[layer]) == 1:
        return None
    x, weight = layer.inputs[0], get_weight(layer)
    split = x.shape[0] - CHANNEL_GROUP // 2
    if not split or split % CHANNEL_GROUP:
        return None
    return pointwise(
        "Add",
        conv(slice_channels(x, 0, split), weight[:, :split], get_bias(layer), layer.name, **layer.attributes),
        conv(slice_channels(x, split, x.shape[0]), weight[:, split:], 0, layer.name, **layer.attributes),
    )


def pair_adjacent_pixels(layer: Layer, users: Users) -> Layer | None:
    """16 channels cost as much as 32. Stacking each pixel with its left neighbour makes a 3x3 kernel 3x2."""
    half = CHANNEL_GROUP // 2
    if layer.op != "Conv" or get_weight(layer).shape[1:] != (half, 3, 3):
        return None
    x, weight = layer.inputs[0], get_weight(layer)
    pairs = next((other for other in users[x] if other.name == "pairs"), None)
    if pairs is None:
        stacking = np.eye(CHANNEL_GROUP).reshape(CHANNEL_GROUP, 2, half).transpose(0, 2, 1)[:, :, None]
        if is_single_use(x, "Abs", users):  # Abs fuses with the pairing convolution
            pairs = pointwise("Abs", conv(x.inputs[0], stacking, name="pairs", pads=[0, 1, 0, 0]))
        elif len(weight) >= CHANNEL_GROUP:
            pairs = conv(x, stacking, name="pairs", pads=[0, 1, 0, 0])
        else:  # the pairing would cost more than it saves
            return None
    left, middle, right = np.moveaxis(weight, 3, 0)
    paired = np.stack([np.hstack([left, middle]), np.hstack([0 * right, right])], 3)
    return conv(pairs, paired, get_bias(layer), layer.name, pads=[1, 0, 1, 1])


RULES: list[Rule] = [
    duplicate_small_conv,
    replace_sub_with_add,
    propagate_negation,
    replace_clip_gate,
    fold_residual_branch,
    fold_offset,
    split_unaligned_channels,
    pair_adjacent_pixels,
]


def optimize_graph(graph: LayerGraph, rules: list[Rule]) -> None:
    """Apply each rule in order, until it matches no layer."""
    for rule in rules:
        while _apply_rule(rule, graph):
            pass


def _apply_rule(rule: Rule, graph: LayerGraph) -> bool:
    users = graph.get_users()
    for layer in graph.sort_layers():
        if rewritten := rule(layer, users):
            layer.replace_with(rewritten)
            return True
    return False
