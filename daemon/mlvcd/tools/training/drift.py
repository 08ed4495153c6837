"""Measures the drift between an fp16 encoder and a float32 decoder, which training can increase."""

from collections.abc import Sequence
from itertools import chain, islice
from random import Random

import numpy as np
import torch
from torch import Tensor

from mlvcd.codec.gop import KEYFRAME
from mlvcd.codec.references import QualityOffsets, ReferenceBuffer
from mlvcd.model.dash.network import FEATURE_CHANNELS, MEMORY_CHANNELS, DashNetwork, render_picture
from mlvcd.model.graph import Arrays
from mlvcd.tools.evaluation.metrics import PLANE_WEIGHTS
from mlvcd.tools.training.augmentation import augment_scene, crop_shot
from mlvcd.tools.training.dataset import Shot
from mlvcd.tools.training.losses import compute_plane_mse
from mlvcd.tools.training.torch_ops import TorchOps

MAX_DRIFT_DB = 0.1
Q_VALUES, CROP_SIZE = (10, 30, 50), 128


def _round_to_fp16(x: Tensor) -> Tensor:
    return x.half().float()


class _Fp16TorchOps(TorchOps):
    """Emulates the NPU, where the inputs and outputs of every convolution are fp16."""

    def conv(self, layer: str, x: Tensor) -> Tensor:
        return _round_to_fp16(super().conv(layer, _round_to_fp16(x)))

    def get_gain(self, row: str) -> Tensor:
        return _round_to_fp16(super().get_gain(row))


def measure_drift_db(
    weights: Arrays, offsets: QualityOffsets, shots: Sequence[Shot], frame_count: int
) -> float:
    """Return the decoder's mean PSNR loss over the last tenth of one GOP, for the worst of `Q_VALUES`."""
    tensors = {name: torch.from_numpy(array.astype(np.float32)) for name, array in weights.items()}
    rng, references, psnr_losses = Random(0), ReferenceBuffer(offsets), []
    scenes = [augment_scene(crop_shot(rng.choice(shots), CROP_SIZE, 8, rng), rng, 0) for _ in Q_VALUES]
    encoder_ref = decoder_ref = torch.zeros(
        len(Q_VALUES), FEATURE_CHANNELS + MEMORY_CHANNELS, CROP_SIZE // 8, CROP_SIZE // 8
    )
    for index, pictures in enumerate(
        islice(zip(*map(chain.from_iterable, scenes), strict=True), frame_count)
    ):
        flags, picture = 0 if index else KEYFRAME, torch.stack(pictures)
        request = references.create_request(flags, 0)
        references.commit(flags, request)
        q = torch.tensor(Q_VALUES) + request.quality_row
        ops = TorchOps(tensors, q, q)
        symbols, frame = DashNetwork(_Fp16TorchOps(tensors, q, q), encoder_ref).encode(picture)
        encoder_ref = _round_to_fp16(frame.reference)
        decoder_ref = _round_to_fp16(DashNetwork(ops, decoder_ref).decode(symbols).reference)
        if request.clear_memory:
            encoder_ref[:, FEATURE_CHANNELS:] = decoder_ref[:, FEATURE_CHANNELS:] = 0
        mse = [
            compute_plane_mse(render_picture(ops, ref), picture) + 1e-6 for ref in (encoder_ref, decoder_ref)
        ]
        psnr_losses.append(10 * (mse[1] / mse[0]).log10() @ torch.tensor(PLANE_WEIGHTS))
    return float(torch.stack(psnr_losses[-frame_count // 10 :]).mean(0).max())
