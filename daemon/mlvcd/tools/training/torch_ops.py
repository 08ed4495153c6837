"""Implements `Ops` in PyTorch, which makes the network differentiable."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from mlvcd.codec.payload import MAX_SYMBOL
from mlvcd.codec.references import KEY_GAIN_PREFIX
from mlvcd.units.limits import MAX_Q

# The sharpness of `soft_round`, where 0 is the identity. Motion trains better with a lower value.
MOTION_SHARPNESS, RESIDUAL_SHARPNESS = 0.6, 0.9


def soft_round(x: Tensor, sharpness: float) -> Tensor:
    """Approximate rounding smoothly: flat near 0, and steep at ±0.5, where a symbol starts to cost bits.

    With a straight-through estimator, a model learns to blur static scenes and then re-encode them.
    """
    return x - sharpness / math.tau * torch.sin(math.tau * functional.hardtanh(x))


def attach_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach())


class TorchOps:
    """Runs one frame of a batch. `q` is each picture's q with its offset, and `key_q` its keyframe's."""

    def __init__(self, weights: Mapping[str, Tensor], q: Tensor, key_q: Tensor) -> None:
        self.weights, self.q, self.key_q = weights, q, key_q
        self.latents: list[Tensor] = []  # the inputs of the quantizer, motion first

    def _get_parameters(self, layer: str) -> tuple[Tensor, Tensor | None]:
        return self.weights[f"{layer}.weight"], self.weights.get(f"{layer}.bias")

    def conv(self, layer: str, x: Tensor) -> Tensor:
        weight, bias = self._get_parameters(layer)
        kernel_size = weight.shape[-1]
        return functional.conv2d(
            x, weight, bias, 1 if kernel_size % 2 else kernel_size, int(kernel_size == 3)
        )

    def conv_replicate(self, layer: str, x: Tensor) -> Tensor:
        return functional.conv2d(functional.pad(x, (1, 1, 1, 1), "replicate"), *self._get_parameters(layer))

    def conv_transpose(self, layer: str, x: Tensor) -> Tensor:
        weight, bias = self._get_parameters(layer)
        return functional.conv_transpose2d(x, weight, bias, weight.shape[-1])

    def get_gain(self, row: str) -> Tensor:
        low, high = self.weights[f"q.{row}"]
        q = self.key_q if row.startswith(KEY_GAIN_PREFIX) else self.q
        return torch.exp(low + (high - low) * (q[:, None] / MAX_Q))[..., None, None]

    def upsample(self, x: Tensor) -> Tensor:
        upsampled: Tensor = functional.interpolate(x, scale_factor=2.0)
        return upsampled

    def quantize(self, x: Tensor) -> Tensor:
        sharpness = RESIDUAL_SHARPNESS if self.latents else MOTION_SHARPNESS
        self.latents.append(x)
        rounded = x.detach().round().clamp(-MAX_SYMBOL, MAX_SYMBOL)
        return attach_gradient(rounded, soft_round(x, sharpness)) if x.requires_grad else rounded

    def relu(self, x: Tensor) -> Tensor:
        return x.relu()

    def clip(self, x: Tensor, low: float = -1, high: float = 1) -> Tensor:
        return functional.hardtanh(x, low, high)

    def abs(self, x: Tensor) -> Tensor:
        return x.abs()

    def slice_channels(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop]

    def concat(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], 1)
