"""Splits footage into training and held-out sets, and loads a training sample that fits in memory."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from random import Random
from typing import NamedTuple

import numpy as np

from mlvcd.errors import CaptureError, UsageError
from mlvcd.media.picture import Pixels
from mlvcd.tools.evaluation.clips import ClipReader, VideoClip
from mlvcd.units.size import Size

type DatasetSplit = tuple[list[ClipReader], list[VideoClip]]  # the training set and the held-out set

MAX_SHOTS, MAX_STILLS, SHOT_FRAMES = 200, 200, 32
MAX_UNSEEKABLE_FRAMES = 1000  # an elementary stream is decoded from its start for every shot
MAX_SHOTS_PER_FRAME = 5  # each with its own crop and scale
MAX_SHOT_SIZE = Size(448, 320)  # limits all shots together to 1.4 GB
SHORT_SIDES = (360, 360, 540, 720)  # scaling targets in pixels, unless a size is given
HELD_OUT_RATIO, MIN_HELD_OUT_FRAMES, MAX_HELD_OUT_CLIPS = 0.2, 16, 3


class Shot(NamedTuple):
    """Consecutive frames in NCHW layout. A still image has one frame."""

    y: Pixels
    uv: Pixels


class ShotSpec(NamedTuple):
    reader: ClipReader
    size: Size
    start_index: int


def _downscale_size(size: Size, short_side: int = SHORT_SIDES[0]) -> Size:
    scale = min(1, short_side / min(size))
    return Size(*(2 * round(side * scale / 2 - 0.01) for side in size))


def hold_out_tails(readers: Sequence[ClipReader], size: Size | None) -> DatasetSplit:
    """Hold out the last `HELD_OUT_RATIO` of up to `MAX_HELD_OUT_CLIPS` videos."""
    eligible = [reader for reader in readers if HELD_OUT_RATIO * reader.frame_count >= MIN_HELD_OUT_FRAMES]
    if not eligible:
        min_frames = math.ceil(MIN_HELD_OUT_FRAMES / HELD_OUT_RATIO)
        raise UsageError(f"no video has the {min_frames} frames needed for a split; specify --held-out")
    truncated, clips = {}, []
    for reader in eligible[:: math.ceil(len(eligible) / MAX_HELD_OUT_CLIPS)]:
        split_index = round(reader.frame_count * (1 - HELD_OUT_RATIO))
        truncated[reader] = ClipReader(reader.path, reader.size, split_index, reader.can_seek)
        clips.append(VideoClip(reader.path, size or _downscale_size(reader.size), split_index))
    return [truncated.get(reader, reader) for reader in readers], clips


def hold_out_files(
    readers: Sequence[ClipReader], held: Sequence[ClipReader], size: Size | None
) -> DatasetSplit:
    """Hold out the files `held`, and remove them from `readers` if they are in both."""
    held_paths = {reader.path.resolve() for reader in held}
    training = [reader for reader in readers if reader.path.resolve() not in held_paths]
    if not any(reader.frame_count > 1 for reader in training):
        raise UsageError("--held-out includes every video, so the training set is empty")
    videos = [reader for reader in held if reader.frame_count > 1]
    return training, [VideoClip(reader.path, size or _downscale_size(reader.size)) for reader in videos]


def _read_shot(spec: ShotSpec, rng: Random) -> Shot | None:
    crop = Size(*(min(limit, side // 16 * 16) for limit, side in zip(MAX_SHOT_SIZE, spec.size, strict=True)))
    left, top = (rng.randint(0, (full - side) // 2) for full, side in zip(spec.size, crop, strict=True))
    chroma = np.s_[top : top + crop.height // 2, left : left + crop.width // 2]
    luma = np.s_[None, 2 * top : 2 * top + crop.height, 2 * left : 2 * left + crop.width]
    pictures = islice(spec.reader.read_from(spec.start_index, spec.size), SHOT_FRAMES)
    frames = [(y[luma].copy(), np.stack([u[chroma], v[chroma]])) for y, u, v in pictures]
    return Shot(*map(np.stack, zip(*frames, strict=True))) if frames else None


def plan_shots(readers: Sequence[ClipReader], size: Size | None, crop_size: int) -> list[ShotSpec]:
    """Space a bounded number of shots evenly over the total duration of the videos."""
    rng, usable = Random(0), [reader for reader in readers if min(size or reader.size) >= crop_size]
    videos = [reader for reader in usable if reader.frame_count > 1]
    stills = [reader for reader in usable if reader.frame_count <= 1]
    if not videos:
        raise UsageError(f"training needs video of at least {crop_size}x{crop_size} pixels")
    for reader in videos:
        if not reader.can_seek and reader.frame_count > MAX_UNSEEKABLE_FRAMES:
            problem = f"{reader.path} is not seekable and exceeds {MAX_UNSEEKABLE_FRAMES} frames"
            raise UsageError(f"{problem}; remux it with: ffmpeg -i IN -c copy OUT.mp4")
    ends = np.cumsum([reader.frame_count for reader in videos])
    shot_count = min(MAX_SHOTS, math.ceil(MAX_SHOTS_PER_FRAME * ends[-1] / SHOT_FRAMES))
    starts = [(reader, 0) for reader in rng.sample(stills, min(len(stills), MAX_STILLS))]
    for position in (np.arange(shot_count) + 0.5) * ends[-1] / shot_count:
        reader = videos[index := int(np.searchsorted(ends, position))]
        fraction = 1 - (ends[index] - position) / reader.frame_count
        starts.append((reader, int(fraction * max(0, reader.frame_count - SHOT_FRAMES))))
    return [ShotSpec(r, size or _downscale_size(r.size, rng.choice(SHORT_SIDES)), i) for r, i in starts]


def read_shots(specs: Sequence[ShotSpec], on_progress: Callable[[], object]) -> list[Shot]:
    shots = []
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for shot in pool.map(_read_shot, specs, map(Random, range(len(specs)))):
            shots += [shot] if shot else []
            on_progress()
    if not any(len(shot.y) > 1 for shot in shots):
        raise CaptureError("none of the training videos could be decoded")
    return shots
