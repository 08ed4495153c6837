"""The `dash` network. Recording and training share this definition; docs/model.md explains it.

Pictures are blocks, normalized as level / 255 - 0.5. The reference is `feature ‖ memory`: the decoded picture
in a DCT basis, and the motion state. With zero symbols and zero memory, the reference passes through bit for
bit. This requires the biases of `context` and `motion_out.*` to be at most 0, and the other correcting layers
to have no bias. Any change must preserve both conditions.
"""

from typing import NamedTuple

from mlvcd.model.ops import Ops, Tensor

FEATURE_CHANNELS, MEMORY_CHANNELS = 80, 16


class FrameTensors[T: Tensor](NamedTuple):
    """The tensors that coding one frame produces."""

    reference: T
    prediction: T  # the motion-compensated feature, before the residual
    motion: T


class DashNetwork[T: Tensor]:
    """Codes one frame. Encoder and decoder first extrapolate the reference along the motion in its memory."""

    def __init__(self, ops: Ops[T], reference: T) -> None:
        self.ops = ops
        feature = ops.slice_channels(reference, 0, FEATURE_CHANNELS)
        self.memory = ops.slice_channels(reference, FEATURE_CHANNELS, FEATURE_CHANNELS + MEMORY_CHANNELS)
        self.context = compute_context(ops, self.memory)
        factors = ops.conv("coast.factors", feature)
        self.extrapolated = self._compensate("coast", feature, factors, self.context)
        self.factors = ops.conv("steer.factors", self.extrapolated)

    def encode(self, picture: T) -> tuple[dict[str, T], FrameTensors[T]]:
        ops = self.ops
        target = ops.conv("basis", picture)
        correction = ops.quantize(self._encode_motion(target))
        motion, prediction = self._predict(correction)
        residual = (target - prediction) * ops.get_gain("gain")
        broad, detail = map(ops.quantize, self._encode_residual(residual, motion))
        symbols = {"motion": correction, "broad": broad, "detail": detail}
        return symbols, self._reconstruct(broad, detail, motion, prediction)

    def decode(self, symbols: dict[str, T]) -> FrameTensors[T]:
        return self._reconstruct(symbols["broad"], symbols["detail"], *self._predict(symbols["motion"]))

    def _compensate(self, name: str, picture: T, factors: T, control: T) -> T:
        """Motion compensation without warping, which the NPU lacks: add gated, phase-shifted copies."""
        conv = self.ops.conv
        return picture + conv(f"{name}.mix", factors * conv(f"{name}.gate", control))

    def _encode_motion(self, target: T) -> T:
        ops, conv = self.ops, self.ops.conv
        texture = ops.clip(self.factors)
        match = ops.clip(conv("motion_in.error", target - self.extrapolated)) * texture
        hidden = ops.relu(
            conv("motion_in.match", match)
            + conv("motion_in.texture", texture * texture)
            + conv("motion_in.context", self.context)
        )
        hidden = run_resblock(ops, hidden, "motion_in.a", "motion_in.b")
        hidden = run_resblock(ops, hidden, "motion_in.c", "motion_in.d")
        return conv("motion_in.out", hidden) * ops.get_gain("motion_gain")

    def _predict(self, correction: T) -> tuple[T, T]:
        """Return the decoded motion and the motion-compensated prediction."""
        motion = decode_motion(self.ops, correction, self.context)
        first = self._compensate("steer", self.extrapolated, self.factors, motion)
        return motion, self._compensate("trim", first, self.ops.conv("trim.factors", first), motion)

    def _encode_residual(self, residual: T, motion: T) -> tuple[T, T]:
        """Transform the residual, and shrink coefficients whose rate outweighs their distortion."""
        ops, conv = self.ops, self.ops.conv
        broad, detail = conv("broad_in", residual), conv("detail_in", residual)
        broad_clip, detail_clip = ops.clip(broad), ops.clip(detail)
        fine = ops.relu(conv("worth.energy", detail_clip * detail_clip) + conv("worth.motion", motion))
        fine = ops.relu(conv("worth.a", fine))
        coarse = ops.relu(conv("worth.broad_energy", broad_clip * broad_clip) + conv("worth.down", fine))
        return (
            broad + broad_clip * conv("worth.broad", coarse),
            detail + detail_clip * conv("worth.detail", fine),
        )

    def _reconstruct(self, broad: T, detail: T, motion: T, prediction: T) -> FrameTensors[T]:
        """Add the decoded residual, and apply the in-loop filter where there is a residual or motion."""
        ops, conv = self.ops, self.ops.conv
        change = ops.conv_transpose("broad_out", broad) + conv("detail_out", detail)
        coded = conv("filter.coded", ops.abs(ops.clip(change)))
        active = ops.clip(coded + conv("filter.moved", motion), 0, 1)
        scaled = prediction * ops.get_gain("gain") + change
        hidden = ops.clip(conv("filter.picture", scaled) + conv("filter.change", change))
        hidden = run_resblock(ops, hidden, "filter.a", "filter.b")
        feature = prediction + (change + conv("filter.out", hidden * active)) * ops.get_gain("step")
        reference = ops.concat(ops.clip(feature, -6, 6), update_memory(ops, self.memory, motion))
        return FrameTensors(reference, prediction, motion)


def run_resblock[T: Tensor](ops: Ops[T], x: T, first: str, second: str) -> T:
    return x + ops.conv(second, ops.relu(ops.conv(first, x)))


def compute_context[T: Tensor](ops: Ops[T], memory: T) -> T:
    return ops.clip(ops.conv("context", memory), 0, 6)


def decode_motion[T: Tensor](ops: Ops[T], correction: T, context: T) -> T:
    """Decode the motion from its quantized `correction` and the motion `context`."""
    conv = ops.conv
    correction = correction * ops.get_gain("motion_step")
    hidden = ops.relu(conv("motion_out.a", correction) + conv("motion_out.context", context))
    hidden = ops.relu(conv("motion_out.b", hidden))
    hidden = ops.relu(ops.upsample(conv("motion_out.c", hidden)) + conv("motion_out.skip", context))
    return ops.clip(conv("motion_out.d", hidden), 0, 6)


def update_memory[T: Tensor](ops: Ops[T], memory: T, motion: T) -> T:
    """Small values decay quickly, so that the memory reaches zero when the scene stops moving."""
    memory = ops.clip(ops.conv("memory.keep", memory) + ops.conv("memory.motion", motion), -4, 4)
    return memory * ops.clip(ops.conv("memory.hold", ops.abs(memory)), 0, 1)


def render_picture[T: Tensor](ops: Ops[T], reference: T) -> T:
    """Return the picture in `reference`, without the post-filter."""
    return ops.conv("render", ops.slice_channels(reference, 0, FEATURE_CHANNELS))
