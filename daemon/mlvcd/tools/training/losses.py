"""Loss functions: rate and distortion for the codec, and distortion alone for the post-filter."""

from typing import NamedTuple

import torch
from torch import Tensor

from mlvcd.codec.group_sums import GROUP_SIZE
from mlvcd.model.dash.network import (
    FEATURE_CHANNELS,
    DashNetwork,
    FrameTensors,
    compute_context,
    decode_motion,
    render_picture,
    update_memory,
)
from mlvcd.model.dash.post_filter import apply_post_filter
from mlvcd.tools.evaluation.metrics import PLANE_WEIGHTS
from mlvcd.tools.training.torch_ops import (
    MOTION_SHARPNESS,
    RESIDUAL_SHARPNESS,
    TorchOps,
    attach_gradient,
    soft_round,
)
from mlvcd.units.limits import MAX_Q

PLANE_CHANNELS = [64, 16, 16]  # Y, U and V in a block
MAX_QSTEP, MIN_QSTEP = 117 / 255, 7.2 / 255  # quantization steps at q 0 and q 63
RD_LAMBDA = 0.2  # the distortion that is worth one bit, in squared quantization steps
CHROMA_WEIGHT, FLIP_WEIGHT, GROWTH_WEIGHT = 2.2**2, 9.0, 0.5
PROPAGATION_FRAMES = 3.0  # later frames that inherit the distortion of a sequence's last frame
PERTURBATION_RMS, MIN_LOG_DECAY = 0.03, 0.12
TYPICAL_MSE = (1 / 200, 1 / 600, 1 / 600)  # of Y, U and V, in squared quantization steps


def _compute_qstep(q: Tensor) -> Tensor:
    return MAX_QSTEP * torch.pow(MIN_QSTEP / MAX_QSTEP, q / MAX_Q)


def compute_plane_mse(picture: Tensor, original: Tensor) -> Tensor:
    """Return the mean squared error, indexed by picture and plane."""
    channel_mse = (picture - original).square().mean((2, 3))
    return torch.stack([plane.mean(1) for plane in torch.split(channel_mse, PLANE_CHANNELS, 1)], 1)


def _compute_geometric_entropy(mean: Tensor) -> Tensor:
    root = (1 + mean * mean).sqrt()
    return torch.log2(mean + root) + mean * torch.log2((1 + root) / mean)


def _estimate_bits(latent: Tensor, sharpness: float) -> Tensor:
    """Return bits per picture, assuming one two-sided geometric distribution per group and position."""
    magnitudes = attach_gradient(latent.round().abs(), soft_round(latent, sharpness).abs())
    sums = torch.unflatten(6 * torch.log1p(magnitudes / 5.5), 1, (-1, GROUP_SIZE)).sum(2)
    min_entropy = _compute_geometric_entropy(sums.new_tensor(0.2 / GROUP_SIZE))
    value_bits = _compute_geometric_entropy((sums + 0.2) / GROUP_SIZE) - min_entropy
    return (GROUP_SIZE * value_bits + torch.log2(1 + sums)).sum((1, 2, 3))


def _compute_flip_penalty(latent: Tensor) -> Tensor:
    """Return zero, with the gradient that linearized distortion omits when a symbol flips between 0 and 1."""
    clamped = latent.clamp(-1, 1)
    errors = (soft_round(clamped, RESIDUAL_SHARPNESS) - clamped.detach().round()).abs().sum((1, 2, 3))
    return errors - errors.detach()


def _propagate_error(ops: TorchOps, memory: Tensor, motion: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log gain of one frame for a perturbation `error` of the motion memory, and the new error."""
    error = error + 0.05 * torch.randn_like(error) * (memory != 0)
    error = PERTURBATION_RMS * error / (error.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-3)
    high, low = (
        update_memory(ops, x, decode_motion(ops, motion, compute_context(ops, x)))
        for x in (memory + error, memory - error)
    )
    derivative = (high - low) / (2 * PERTURBATION_RMS)
    return (derivative.square().mean((1, 2, 3)) + 1e-4).log() / 2, derivative.detach()


class FrameLoss(NamedTuple):
    """The loss terms of each picture in a batch, in bits per pixel."""

    rate: Tensor
    distortion: Tensor  # not yet divided by the squared quantization step
    penalty: Tensor


def compute_frame_loss(
    ops: TorchOps, picture: Tensor, reference: Tensor, perturbation: Tensor
) -> tuple[FrameTensors[Tensor], FrameLoss, Tensor]:
    """Encode one frame. `perturbation` is a simulated rounding error, whose growth is penalized."""
    symbols, frame = DashNetwork(ops, reference).encode(picture)
    motion, *residuals = ops.latents
    bits, penalty = _estimate_bits(motion, MOTION_SHARPNESS), picture.new_zeros(())
    for latent in residuals:
        bits = bits + _estimate_bits(latent, RESIDUAL_SHARPNESS)
        penalty = penalty + FLIP_WEIGHT * _compute_flip_penalty(latent)
    # The prediction error is also penalized directly, because little gradient passes through the quantizer.
    prediction_error = (ops.conv("basis", picture) - frame.prediction) * ops.get_gain("gain")
    penalty = penalty + torch.log1p(8 * prediction_error.square().mean(1)).sum((1, 2))
    memory = reference[:, FEATURE_CHANNELS:].detach()
    log_gain, perturbation = _propagate_error(ops, memory, symbols["motion"].detach(), perturbation)
    y, u, v = compute_plane_mse(render_picture(ops, frame.reference), picture).unbind(1)
    pixel_count, distortion = 64 * picture[0, 0].numel(), (y + CHROMA_WEIGHT * (u + v) / 4) / RD_LAMBDA
    rate, penalty = (
        bits / pixel_count,
        penalty / pixel_count + GROWTH_WEIGHT * (log_gain + MIN_LOG_DECAY).relu(),
    )
    return frame, FrameLoss(rate, distortion, penalty), perturbation


def compute_codec_loss(frame_losses: list[FrameLoss], q: Tensor) -> Tensor:
    """Combine the losses of a sequence. `q` includes the offsets, and is indexed by frame and stream."""
    rate, distortion, penalty = (torch.stack(term) for term in zip(*frame_losses, strict=True))
    propagated = PROPAGATION_FRAMES * distortion[-1] / _compute_qstep(q.mean(0)).square()
    loss = (rate + distortion / _compute_qstep(q).square() + penalty).mean(0) + propagated / len(frame_losses)
    # This weighting gives a relative saving nearly the same value at every bit rate.
    return (loss * (rate.detach().mean(0) + 0.02).pow(-0.6)).mean()


def compute_filter_loss(ops: TorchOps, frame: FrameTensors[Tensor], picture: Tensor) -> Tensor:
    """Return the post-filter's change in MSE relative to the typical MSE, which tracks the change in PSNR."""
    input_mse = compute_plane_mse(render_picture(ops, frame.reference), picture)
    scale = input_mse + picture.new_tensor(TYPICAL_MSE) * _compute_qstep(ops.q)[:, None].square()
    output_mse = compute_plane_mse(apply_post_filter(ops, frame), picture)
    return (2 * (output_mse - input_mse) / scale @ picture.new_tensor(PLANE_WEIGHTS)).mean()
