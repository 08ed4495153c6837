"""Rewrites of operators in Microsoft's models that the NPU does not support or runs slowly."""

from dataclasses import replace
from functools import reduce

import numpy as np

from mlvcd.tools.npu_compiler.layers import Floats, Layer, constant, conv, pointwise
from mlvcd.tools.npu_compiler.rewrites import (
    Rule,
    Users,
    copy_conv,
    get_bias,
    get_weight,
    identity,
    is_1x1,
    is_single_use,
)

# Knots of a piecewise-linear approximation of 1/x. x is clamped to their range.
KNOTS = 0.5 * 4.0 ** np.arange(7)
CHORD_SCALE, NEWTON_STEPS = 0.78, 3  # the scaled chords are within 22%; each step squares the error


def split_concat_conv(layer: Layer, users: Users) -> Layer | None:
    """conv(a ‖ b) = conv(a) + conv(b). This removes the Concat, and conv(a) can merge with a's producer."""
    if not (is_1x1(layer) and is_single_use(concat := layer.inputs[0], "Concat", users)):
        return None
    first, second = concat.inputs
    if not (is_single_use(first, "Conv", users) or is_single_use(first, "DepthToSpace", users)):
        return None
    weights = np.split(get_weight(layer), [first.shape[0]], 1)
    first_conv = copy_conv(layer, first, weights[0], get_bias(layer))
    return pointwise("Add", first_conv, copy_conv(layer, second, weights[1], 0 * get_bias(layer)))


def _compose_convs(inner: Layer, outer: Layer, phases: int = 1) -> tuple[Floats, Floats]:
    """The weight and bias of `inner` followed by the 1x1 convolution `outer` on each of its `phases`."""
    matrix, weight = get_weight(outer)[..., 0, 0], get_weight(inner)
    merged = matrix @ weight.reshape(matrix.shape[1], -1)
    bias = matrix @ get_bias(inner).reshape(-1, phases) + get_bias(outer)[:, None]
    return merged.reshape(-1, *weight.shape[1:]), bias.ravel()


def merge_convs(layer: Layer, users: Users) -> Layer | None:
    """Merge a 1x1 convolution into the preceding convolution, even across a pixel shuffle."""
    if not is_1x1(layer) or len(users[source := layer.inputs[0]]) > 1:
        return None
    is_shuffled = source.op == "DepthToSpace"
    inner = source.inputs[0] if is_shuffled else source
    if not is_single_use(inner, "Conv", users) or "group" in inner.attributes:
        return None
    weight, bias = _compose_convs(inner, layer, source.attributes["blocksize"] ** 2 if is_shuffled else 1)
    merged = copy_conv(inner, inner.inputs[0], weight, bias)
    merged.shape = len(bias), *inner.shape[1:]
    return replace(source, inputs=[merged], shape=layer.shape) if is_shuffled else merged


def split_pixel_shuffle(layer: Layer, users: Users) -> Layer | None:
    """Use one depthwise ConvTranspose per phase, at a fifth of the cost of the compiler's dense one."""
    if layer.op != "DepthToSpace" or not is_single_use(source := layer.inputs[0], "Conv", users):
        return None
    block_size, channels, phases = layer.attributes["blocksize"], layer.shape[0], []
    for phase in range(block_size**2):
        parameters = (values[phase :: block_size**2] for values in (get_weight(source), get_bias(source)))
        phase_conv = copy_conv(source, source.inputs[0], *parameters)
        phase_conv.shape = channels, *source.shape[1:]
        kernel = np.tile(np.eye(block_size**2)[phase].reshape(block_size, block_size), (channels, 1, 1, 1))
        inputs = [phase_conv, constant(kernel), constant(np.zeros(channels))]
        geometry = {"strides": [block_size] * 2, "group": channels}
        phases.append(Layer("ConvTranspose", inputs, layer.shape, layer.name, attributes=geometry))
    return reduce(lambda total, phase: pointwise("Add", total, phase), phases)


def _tile_channels(matrix: Floats, layer: Layer) -> Floats:
    """1x1 weights that apply the same matrix to each of the layer's channels."""
    return np.kron(matrix, np.eye(layer.shape[0])).astype(np.float64)[..., None, None]


def expand_reciprocal(layer: Layer, users: Users) -> Layer | None:
    """Division runs on the CPU. Approximate 1/x by a sum of Relus, and refine it by r * (2 - x * r)."""
    if layer.op != "Reciprocal":
        return None
    x = pointwise("Clip", layer.inputs[0], KNOTS[0], KNOTS[-1])
    slopes = np.append(np.diff(1 / KNOTS) / np.diff(KNOTS), 0)
    ramps = conv(x, _tile_channels(-1 / KNOTS[1:, None], x), 1, "reciprocal")
    ramp_weights = CHORD_SCALE * np.diff(slopes) * KNOTS[1:]
    estimate = conv(pointwise("Relu", ramps), _tile_channels(ramp_weights, x), CHORD_SCALE / KNOTS[-1])
    for _ in range(NEWTON_STEPS):
        estimate = pointwise("Mul", identity(pointwise("Mul", x, estimate), -1, 2), estimate)
    return estimate


REPLACEMENTS: list[Rule] = [split_concat_conv, merge_convs, split_pixel_shuffle, expand_reciprocal]
