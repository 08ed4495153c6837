"""Fits the rate curves in a model's manifest to video clips."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from statistics import linear_regression

import numpy as np

from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.gop import KEYFRAME, RECOVERY, Gop
from mlvcd.codec.leaky_bucket import RateCurve, RateCurves
from mlvcd.inference.backends import CPU, create_encoder, open_backend
from mlvcd.model.package import Model
from mlvcd.tools.evaluation.clips import VideoClip
from mlvcd.units.size import Size

SIZE, Q_VALUES = Size(640, 360), (12, 40)
GOP, FRAME_COUNT = Gop(0, 1, 16), 25  # two cycles of quality offsets, a recovery frame, and a third cycle
FRAME_TYPES = {KEYFRAME: "keyframe", RECOVERY: "recovery"}


def fit_rate_curves(model: Model, paths: Iterable[Path]) -> RateCurves:
    """For each frame type, regress the logarithm of the mean bits per pixel on q."""
    backend, blocks = open_backend(model, "encoder", SIZE, CPU), create_blocks(SIZE)
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for path in paths:
        for q in Q_VALUES:
            encoder, p_frame_type = create_encoder(backend, GOP), "after_keyframe"
            frame_bits: dict[tuple[str, int], list[int]] = defaultdict(list)
            for picture in islice(VideoClip(path, SIZE).read_pictures(loop=True), FRAME_COUNT):
                BlockSplitter(SIZE).split_picture(picture, blocks)
                frame = encoder.analyze_frame(blocks, q, encoder.payload.create_symbols())
                frame_type = FRAME_TYPES.get(frame.flags & (KEYFRAME | RECOVERY))
                frame_bits[frame_type or p_frame_type, frame.q].append(8 * len(encoder.pack(frame)))
                p_frame_type = f"after_{frame_type}" if frame_type else p_frame_type
            for (name, frame_q), bits in frame_bits.items():
                points[name].append((frame_q, float(np.log(np.mean(bits) / SIZE.width / SIZE.height))))
    fits = (linear_regression(*zip(*points[name], strict=True)) for name in RateCurves._fields)
    return RateCurves(
        *(
            RateCurve(float(f"{np.exp(fit.intercept):.3g}"), *[round(-float(fit.slope), 4)] * 2)
            for fit in fits
        )
    )
