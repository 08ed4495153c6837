"""Generates augmented training video: crops of real shots, and still frames with synthetic camera motion."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mlvcd.codec.references import QUALITY_ROWS
from mlvcd.tools.training.dataset import Shot
from mlvcd.units.limits import MAX_Q

type PlaneTensors = tuple[Tensor, Tensor]  # Y and UV, NCHW, from 0 to 255

REAL_VIDEO_RATIO = 0.75
MEAN_SCENE_FRAMES = 24
SCENE_CUT_RATIO = 0.1  # of scene changes, which are coded without a keyframe


def _sample_log_uniform(rng: Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def crop_shot(shot: Shot, crop_size: int, length: int, rng: Random) -> Iterator[PlaneTensors]:
    """Loop a random crop forwards and backwards, `length` frames at a time, sometimes at half frame rate."""
    y, uv = torch.from_numpy(shot.y), torch.from_numpy(shot.uv)
    top, left = (rng.randint(0, (side - crop_size) // 2) for side in y.shape[2:])
    y = y[..., 2 * top : 2 * top + crop_size, 2 * left : 2 * left + crop_size]
    uv = uv[..., top : top + crop_size // 2, left : left + crop_size // 2]
    last, stride = len(y) - 1, rng.choice([1] * 6 + [2])
    for start in count(rng.randrange(len(y) // 2), length * stride):
        indices = last - ((start + stride * torch.arange(length)) % (2 * last) - last).abs()
        yield y[indices].float(), uv[indices].float()


def _generate_motion(rng: Random, crop_size: int, is_moving: bool) -> Iterator[Tensor]:
    """Yield affine maps from the crop to a still frame, in half crop sizes: pan, zoom and camera shake."""
    zoom = _sample_log_uniform(rng, 0.001, 0.02) * (is_moving and rng.random() < 0.5)
    speed, shake = (_sample_log_uniform(rng, 0.05, high) * is_moving * 2 / crop_size for high in (6, 0.8))
    flow = (1 - zoom) * torch.eye(2) + (0.4 * zoom + 0.0007 * is_moving) * torch.randn(2, 2)
    velocity, jitter = speed * torch.randn(2, 1), torch.zeros(2, 1)
    matrix, offset = _sample_log_uniform(rng, 0.9, 1.5) * torch.eye(2), 0.5 * torch.randn(2, 1)
    while True:
        yield torch.cat([matrix, offset], 1)
        jitter = 0.7 * jitter + shake * torch.randn(2, 1)
        matrix, offset = matrix @ flow, offset + matrix @ (velocity + jitter)


def _warp_still(
    shot: Shot, crop_size: int, length: int, rng: Random, is_moving: bool
) -> Iterator[tuple[PlaneTensors, Tensor]]:
    """Yield warps of one frame of `shot`, each with its luma sampling grid in half crop sizes."""
    index = rng.randrange(len(shot.y))
    stills = [torch.from_numpy(plane[index]).float().expand(length, -1, -1, -1) for plane in shot]
    scale, motion = crop_size / torch.tensor(shot.y.shape[:1:-1]), _generate_motion(rng, crop_size, is_moving)
    while True:
        maps = torch.stack([next(motion) for _ in range(length)])
        grids = [functional.affine_grid(maps, [length, 1, n, n], False) for n in (crop_size, crop_size // 2)]
        y, uv = (
            functional.grid_sample(still, grid * scale, "bicubic", "reflection", False)
            for still, grid in zip(stills, grids, strict=True)
        )
        yield (y, uv), grids[0]


def _composite_scene(
    shots: Sequence[Shot], crop_size: int, length: int, rng: Random
) -> Iterator[PlaneTensors]:
    """Blend a moving superelliptic foreground over a static or moving background."""
    background = _warp_still(rng.choice(shots), crop_size, length, rng, rng.random() < 0.6)
    foreground = _warp_still(rng.choice(shots), crop_size, length, rng, True)
    radii = torch.tensor([rng.uniform(0.1, 0.9), rng.uniform(0.1, 0.9)])
    for ((y, uv), _), ((foreground_y, foreground_uv), grid) in zip(background, foreground, strict=False):
        distance = (grid / radii).pow(4).sum(3).pow(0.25)
        alpha = (0.3 * crop_size * (1 - distance) * radii.min()).clamp(0, 1)[:, None]
        yield y.lerp(foreground_y, alpha), uv.lerp(foreground_uv, functional.avg_pool2d(alpha, 2))


def augment_scene(scene: Iterator[PlaneTensors], rng: Random, noise_probability: float) -> Iterator[Tensor]:
    """Randomize contrast, brightness, saturation, noise and mirroring, and convert to normalized blocks."""
    contrast = _sample_log_uniform(rng, 0.7, 1.4) if rng.random() < 0.4 else 1
    brightness, saturation = rng.gauss(0, 8), _sample_log_uniform(rng, 0.8, 1.25)
    noise_sigma = _sample_log_uniform(rng, 0.3, 4) * (rng.random() < noise_probability)
    flip_axes = [3] * (rng.random() < 0.5)
    for y, uv in scene:
        luma = ((y - 110) * contrast + 110 + brightness).flip(flip_axes)
        chroma = ((uv - 128) * contrast * saturation + 128).flip(flip_axes)
        blocks = torch.cat([functional.pixel_unshuffle(luma, 8), functional.pixel_unshuffle(chroma, 4)], 1)
        if noise_sigma:
            noise = noise_sigma * torch.randn_like(blocks)
            noise[:, 64:] /= 2
            blocks += noise
        yield blocks.round().clamp(0, 255) / 255 - 0.5


class FrameSequence(NamedTuple):
    """Consecutive frames. Tensors are indexed by frame and, in a batch, then by stream."""

    blocks: Tensor
    q: Tensor  # including the quality offset
    key_q: Tensor
    has_reference: Tensor


def generate_stream(
    shots: Sequence[Shot], crop_size: int, length: int, q_offsets: Sequence[int], rng: Random
) -> Iterator[FrameSequence]:
    """Yield an infinite stream that starts with a keyframe, and changes scene and q at random intervals."""
    video_shots = [shot for shot in shots if len(shot.y) > 1]
    gop_index, key_q, q = 0, 0.0, 0.0
    while True:
        if video_shots and rng.random() < REAL_VIDEO_RATIO:
            scene = augment_scene(crop_shot(rng.choice(video_shots), crop_size, length, rng), rng, 0.1)
        else:
            scene = augment_scene(_composite_scene(shots, crop_size, length, rng), rng, 0.4)
        if not gop_index or rng.random() > SCENE_CUT_RATIO:
            gop_index, q = 0, 0.9 * MAX_Q * rng.random() ** 1.3
            key_q = min(QUALITY_ROWS - 1, q + q_offsets[0] + rng.uniform(6, 26))
        for _ in range(1 + int(rng.expovariate(length / MEAN_SCENE_FRAMES))):
            indices = range(gop_index, gop_index + length)
            rows = [min(QUALITY_ROWS - 1, q + q_offsets[i % len(q_offsets)]) if i else key_q for i in indices]
            has_reference = torch.tensor(indices) > 0
            yield FrameSequence(next(scene), torch.tensor(rows), torch.full([length], key_q), has_reference)
            gop_index += length
