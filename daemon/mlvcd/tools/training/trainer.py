"""One training step: the codec on a short frame sequence, then the post-filter on decoded patches."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlvcd.codec.blocks import CHANNELS
from mlvcd.model.dash.network import FEATURE_CHANNELS, MEMORY_CHANNELS, DashNetwork, FrameTensors
from mlvcd.model.graph import Arrays
from mlvcd.tools.training.augmentation import FrameSequence, generate_stream
from mlvcd.tools.training.dataset import Shot
from mlvcd.tools.training.losses import compute_codec_loss, compute_filter_loss, compute_frame_loss
from mlvcd.tools.training.optimizer import MuonOptimizer
from mlvcd.tools.training.torch_ops import TorchOps

# Exact transforms, and transforms whose large coefficients amplify any change.
FROZEN_PREFIXES = ("basis.", "render.", "unfold.", "fold.", "contrast.", "broad_")
FILTER_PREFIXES = ("polish.", "q.polish_", "q.key_")
WARM_UP_STEPS, DECAY_RATIO = 30, 0.8  # the learning rate decays linearly over this part of a run
# The post-filter needs hundreds of scenes at a time. Its replay buffer takes 10 bytes per pixel.
REPLAY_PIXELS, REPLAY_RATIO = 80_000_000, 0.4
PATCH_BLOCKS = 8  # per side


@dataclass(frozen=True)
class Hyperparameters:
    batch_size: int
    sequence_length: int  # frames of backpropagation through time
    crop_size: int  # pixels
    filter_batch_size: int
    filter_steps: int  # per codec step
    codec_lr: float  # 0 freezes the codec
    filter_lr: float


DEVICE_HYPERPARAMETERS = {
    "cpu": Hyperparameters(8, 4, 128, 32, 2, 0.0005, 0.004),
    "cuda": Hyperparameters(32, 5, 256, 512, 2, 0.0016, 0.008),
}


def select_hyperparameters(device: str, only: str | None) -> Hyperparameters:
    """`only` is the value of `--only`: "filter", "tables" or None."""
    base = DEVICE_HYPERPARAMETERS[device]
    if only == "filter":  # without backpropagation through the codec, a larger batch is cheap
        return replace(base, batch_size=2 * base.batch_size, sequence_length=2, filter_steps=10, codec_lr=0)
    return replace(base, filter_steps=0, codec_lr=0) if only else base


class Trainer:
    def __init__(
        self,
        weights: Arrays,
        q_offsets: Sequence[int],
        shots: Sequence[Shot],
        hparams: Hyperparameters,
        device: str,
    ) -> None:
        self.hparams, self.step_count, self.is_enabled = hparams, 0, hparams.filter_steps > 0
        self._device, self._q_offsets, self._shots = device, q_offsets, shots
        self._weights = {
            k: self._move_tensor(torch.from_numpy(x.astype(np.float32))) for k, x in weights.items()
        }
        trainable = {
            k: x.requires_grad_() for k, x in self._weights.items() if not k.startswith(FROZEN_PREFIXES)
        }
        self._codec_optimizer, self._filter_optimizer = (
            MuonOptimizer({k: x for k, x in trainable.items() if k.startswith(FILTER_PREFIXES) == is_filter})
            for is_filter in (False, True)
        )
        side = hparams.crop_size
        zeros = torch.zeros(hparams.batch_size, FEATURE_CHANNELS + MEMORY_CHANNELS, side // 8, side // 8)
        self._reference, self._perturbation = (
            self._move_tensor(zeros),
            self._move_tensor(zeros[:, FEATURE_CHANNELS:]),
        )
        self._replay_buffer: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=REPLAY_PIXELS // side**2)
        self._reset_streams()

    def _move_tensor(self, x: Tensor) -> Tensor:
        memory_format = torch.channels_last if x.dim() == 4 else torch.preserve_format
        return x.to(self._device, memory_format=memory_format)

    def _reset_streams(self) -> None:
        """The seed is the step count, so that a resumed run gets new samples."""
        torch.manual_seed(self.step_count)
        self._rng, hparams = Random(self.step_count), self.hparams
        self._streams = [
            generate_stream(
                self._shots, hparams.crop_size, hparams.sequence_length, self._q_offsets, self._rng
            )
            for _ in range(hparams.batch_size)
        ]

    def run_step(self, progress: float) -> dict[str, Tensor]:
        """Return the losses by name. `progress` is the completed fraction of the run."""
        self.step_count += 1
        lr_scale = min(1, self.step_count / WARM_UP_STEPS) * min(1, (1 - progress) / DECAY_RATIO)
        fields = zip(*map(next, self._streams), strict=True)
        batch, losses = FrameSequence(*(torch.stack(field, 1).to(self._device) for field in fields)), {}
        if self.hparams.codec_lr:
            losses["codec"] = self._train_codec(batch, lr_scale)
        else:
            self._run_frozen_codec(batch)
        filter_losses = [self._train_filter(lr_scale) for _ in range(self.hparams.filter_steps)]
        return {**losses, "filter": torch.stack(filter_losses).mean()}

    def _prepare_frame(self, batch: FrameSequence, index: int) -> tuple[TorchOps, Tensor, Tensor]:
        reference = torch.where(batch.has_reference[index, :, None, None, None], self._reference, 0)
        ops = TorchOps(self._weights, batch.q[index], batch.key_q[index])
        return ops, self._move_tensor(batch.blocks[index]), self._move_tensor(reference)

    def _store_frame(self, ops: TorchOps, picture: Tensor, frame: FrameTensors[Tensor]) -> None:
        self._reference = frame.reference
        for index in self._rng.sample(range(len(picture)), math.ceil(REPLAY_RATIO * len(picture))):
            sample = torch.cat([tensor[index].detach() for tensor in (picture, *frame)]).half()
            self._replay_buffer.append((sample, ops.q[index], ops.key_q[index]))

    def _run_frozen_codec(self, batch: FrameSequence) -> None:
        with torch.no_grad():
            for index in range(self.hparams.sequence_length):
                ops, picture, reference = self._prepare_frame(batch, index)
                self._store_frame(ops, picture, DashNetwork(ops, reference).encode(picture)[1])

    def _train_codec(self, batch: FrameSequence, lr_scale: float) -> Tensor:
        frame_losses = []
        for index in range(self.hparams.sequence_length):
            ops, picture, reference = self._prepare_frame(batch, index)
            frame, terms, self._perturbation = compute_frame_loss(ops, picture, reference, self._perturbation)
            self._store_frame(ops, picture, frame)
            frame_losses.append(terms)
        loss = compute_codec_loss(frame_losses, batch.q)
        self._codec_optimizer.step(loss, lr_scale * self.hparams.codec_lr)
        self._reference = self._reference.detach()
        return loss.detach()

    def _train_filter(self, lr_scale: float) -> Tensor:
        patches = []
        for sample, q, key_q in self._rng.choices(self._replay_buffer, k=self.hparams.filter_batch_size):
            top, left = (self._rng.randint(0, side - PATCH_BLOCKS) for side in sample.shape[1:])
            patches.append((sample[:, top : top + PATCH_BLOCKS, left : left + PATCH_BLOCKS], q, key_q))
        samples, q, key_q = (torch.stack(field) for field in zip(*patches, strict=True))
        split_indices = np.cumsum([CHANNELS, FEATURE_CHANNELS + MEMORY_CHANNELS, FEATURE_CHANNELS]).tolist()
        picture, *frame = map(self._move_tensor, samples.float().tensor_split(split_indices, 1))
        # The codec's weights are detached, so that no gradients are computed for them.
        weights = {k: x if k.startswith(FILTER_PREFIXES) else x.detach() for k, x in self._weights.items()}
        loss = compute_filter_loss(TorchOps(weights, q, key_q), FrameTensors(*frame), picture)
        self._filter_optimizer.step(loss, lr_scale * self.hparams.filter_lr)
        return loss.detach()

    def export_weights(self) -> Arrays:
        """Return the weights in fp16, as a model stores them."""
        return {name: x.detach().cpu().half().contiguous().numpy() for name, x in self._weights.items()}

    def state_dict(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        optimizers = {"codec": self._codec_optimizer.state, "polish": self._filter_optimizer.state}
        return {"steps": self.step_count, "weights": self._weights, **optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            for key, tensors in self.state_dict().items():
                for name, tensor in tensors.items() if key != "steps" else ():
                    tensor.copy_(state[key][name])
        self.step_count = state["steps"]
        self._reset_streams()
