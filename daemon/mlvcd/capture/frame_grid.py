"""Assigns frames to the slots of a constant-rate grid by their timestamps."""

from fractions import Fraction

# In periods: a frame this near the next free slot takes it. Above 0.5, jitter creates no false gaps.
SLOT_TOLERANCE = 0.75


class FrameGrid:
    def __init__(self, fps: Fraction, source_fps: Fraction | None = None) -> None:
        """If `source_fps` exceeds `fps`, each slot takes the source frame that is nearest to it."""
        self.fps = fps
        self.slot_count = 0  # including empty slots
        self._rate = float(fps)
        self._min_lateness = -SLOT_TOLERANCE * float(fps / (source_fps or fps))
        self._origin = 0.0

    def assign_index(self, timestamp: float) -> int | None:
        """Return the frame's slot index, or None for a surplus frame from a source faster than the grid."""
        if not self.slot_count:
            self._origin = timestamp
        lateness = (timestamp - self._origin) * self._rate - self.slot_count
        if lateness < self._min_lateness:
            return None
        if lateness > SLOT_TOLERANCE:
            self.slot_count += round(lateness)
        self.slot_count += 1
        return self.slot_count - 1

    def get_timestamp(self, index: int) -> float:
        return self._origin + index / self._rate
