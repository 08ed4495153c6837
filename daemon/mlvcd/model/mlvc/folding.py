"""Converts a checkpoint's tensors to those that the graphs use. Each step preserves the function."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlvcd.codec.blocks import CHANNELS
from mlvcd.model.graph import Arrays
from mlvcd.model.mlvc.layout import PIXEL_CHANNELS, UNUSED_PREFIX, Variant

type Weights = dict[str, NDArray[Any]]

FIRST_LAYER, LAST_LAYER = "encoder.conv1", "recon_generation_net.head"


def _pop_layer(weights: Weights, layer: str) -> tuple[NDArray[Any], NDArray[Any]]:
    return weights.pop(f"{layer}.weight"), weights.pop(f"{layer}.bias")


def set_layer(weights: Weights, layer: str, weight: NDArray[Any], bias: NDArray[Any]) -> None:
    weights[f"{layer}.weight"], weights[f"{layer}.bias"] = weight, bias


def _fold_offsets(weights: Weights) -> None:
    """Fold the input's offset of -0.5 into the first layer, and the output's +0.5 into the last."""
    weights[f"{FIRST_LAYER}.bias"] -= weights[f"{FIRST_LAYER}.weight"].sum((1, 2, 3), np.float64) / 2
    weights[f"{LAST_LAYER}.bias"] += 0.5


def _merge_hyper_layers(weights: Weights) -> None:
    """MLVC-S has no activation within each pair of hyper layers, so a pair merges into one 4x4 layer."""
    first, first_bias = _pop_layer(weights, "hyper_encoder.conv.0")
    second, second_bias = _pop_layer(weights, "hyper_encoder.conv.1")
    merged = np.einsum("omab,micd->oiacbd", second, first).reshape(len(second), -1, 4, 4)
    set_layer(weights, "hyper_encoder", merged, second_bias + second.sum((2, 3)) @ first_bias)
    first, first_bias = _pop_layer(weights, "hyper_decoder.conv.0.conv.0")
    second, second_bias = _pop_layer(weights, "hyper_decoder.conv.1.conv.0")
    count = first.shape[1]
    inner, outer = first.reshape(count, 2, 2, count), second.reshape(-1, 2, 2, count)
    merged = np.einsum("ocdm,mabi->oacbdi", outer, inner).reshape(-1, count, 1, 1)
    bias = np.einsum("ocdm,mab->oacbd", outer, first_bias.reshape(count, 2, 2))
    set_layer(weights, "hyper_decoder", merged, (bias + second_bias.reshape(-1, 1, 2, 1, 2)).ravel())


def fold_weights(variant: Variant, checkpoint: Arrays) -> Weights:
    """Convert to the form of Microsoft's ONNX export: alphas and offsets folded, hyper layers merged."""
    skipped = (UNUSED_PREFIX, "bit_estimator_z.")
    weights = {k: array.astype(np.float64) for k, array in checkpoint.items() if not k.startswith(skipped)}
    for name in [name for name in weights if name.endswith((".alpha1", ".alpha2"))]:
        layer = name[: -len("alpha1")] + ("dc.3" if name.endswith("1") else "ffn.2")
        alpha = weights.pop(name)
        set_layer(weights, layer, *(array * alpha for array in _pop_layer(weights, layer)))
    _fold_offsets(weights)
    if not variant.has_deep_prior:
        _merge_hyper_layers(weights)
    return weights


def create_chroma_upsampler() -> NDArray[np.float64]:
    """Return the 0/1 matrix that expands a 4:2:0 block's 96 samples to the network's 192 of 4:4:4."""
    plane, row, column = np.unravel_index(np.arange(PIXEL_CHANNELS), (3, 8, 8))
    sample = np.where(plane, 48 + 16 * plane + row // 2 * 4 + column // 2, row * 8 + column)
    return np.eye(CHANNELS)[sample]


def adapt_to_blocks(exported: Arrays) -> Weights:
    """Adapt the weights to blocks of 8-bit levels, split each gate into its own layer, and cast to fp16."""
    weights: Weights = {name: array.astype(np.float16) for name, array in exported.items()}
    for layer in [name.removesuffix(".weight") for name in weights if name.endswith(".ffn.0.weight")]:
        halves = [np.split(array, 2) for array in _pop_layer(weights, layer)]
        for part, *arrays in zip(("gate", "value"), *halves, strict=True):
            set_layer(weights, f"{layer}.{part}", *arrays)
    upsampling = create_chroma_upsampler()
    first = weights[f"{FIRST_LAYER}.weight"][..., 0, 0].astype(np.float64)
    weights[f"{FIRST_LAYER}.weight"] = (first @ upsampling / 255).astype(np.float32)[..., None, None]
    weights["levels.weight"] = (255 * upsampling / upsampling.sum(0)).T.astype(np.float16)[..., None, None]
    return weights
