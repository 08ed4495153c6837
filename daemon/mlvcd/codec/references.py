"""The decoded picture buffer: selects the slots that each inference reads and writes.

The back end owns the slots' memory. This module handles only their indices, so rotation copies nothing.
"""

from dataclasses import dataclass
from typing import Final, final

from mlvcd.codec.gop import KEYFRAME, MARK, RECOVERY
from mlvcd.errors import FormatError

SLOT_COUNT: Final = 3  # the previous reference, the one being written, and the long-term one
ZERO_SLOT: Final = SLOT_COUNT  # a read-only slot of zeros
NO_SLOT: Final = -1
QUALITY_ROWS: Final = 72
KEY_GAIN_PREFIX: Final = "key_"  # a gain with this name prefix uses the last keyframe's quality row


@dataclass(frozen=True)
class QualityOffsets:
    """A model's periodic schedule, as a function of n, the number of frames coded since the keyframe."""

    q_shift: tuple[int, ...]  # added to q; indexed by n modulo the length
    reset_period: int  # the memory is cleared when n is a multiple of this; 0: never


@final
class InferenceRequest:
    """The slots and quality rows for one inference."""

    def __init__(self, source: int, target: int, quality_row: int, key_row: int, clear_memory: bool) -> None:
        self.source = source
        self.target = target
        self.quality_row = quality_row
        self.key_row = key_row
        self.clear_memory = clear_memory  # zero the target's memory channels after the inference

    def get_row(self, gain: str) -> int:
        return self.key_row if gain.startswith(KEY_GAIN_PREFIX) else self.quality_row


@final
class ReferenceBuffer:
    """Used by encoder and decoder. Only `commit` applies a request, so a failed inference changes nothing."""

    def __init__(self, offsets: QualityOffsets) -> None:
        self.offsets = offsets
        self.previous = NO_SLOT
        self.long_term = NO_SLOT
        self.coded_count = self.key_row = 0

    def get_q_shift(self, flags: int) -> int:
        """Return the offset that is added to the next frame's q."""
        shifts = self.offsets.q_shift
        return shifts[0 if flags & KEYFRAME else self.coded_count % len(shifts)]

    def create_request(self, flags: int, q: int) -> InferenceRequest:
        if flags & KEYFRAME:
            source, n = ZERO_SLOT, 0
        else:
            source, n = self.long_term if flags & RECOVERY else self.previous, self.coded_count
        if self.previous == NO_SLOT and source == NO_SLOT:
            raise FormatError("the frame has no keyframe before it")
        if source == NO_SLOT:
            raise FormatError("the recovery frame has no long-term reference")
        target = 0
        while target in (self.previous, self.long_term):
            target += 1
        row, period = min(QUALITY_ROWS - 1, q + self.get_q_shift(flags)), self.offsets.reset_period
        return InferenceRequest(
            source, target, row, self.key_row if n else row, period > 0 and n % period == 0
        )

    def commit(self, flags: int, request: InferenceRequest) -> None:
        if flags & KEYFRAME:
            self.invalidate_slots()
        self.previous, self.key_row = request.target, request.key_row
        if flags & MARK:
            self.long_term = request.target
        self.coded_count += 1

    def skip_lost_frames(self, count: int, has_mark: bool) -> None:
        """Count lost coded frames, keeping the q shift in phase. The LTR survives unless one had a mark."""
        self.previous = NO_SLOT
        self.coded_count += count
        if has_mark:
            self.long_term = NO_SLOT

    def invalidate_slots(self) -> None:
        """Empty both references, so that only a keyframe can follow."""
        self.previous = self.long_term = NO_SLOT
        self.coded_count = 0
