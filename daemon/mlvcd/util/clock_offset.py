"""The offset from uptime, which is monotonic, to UTC, which may become known only later."""

from typing import Any, Literal, NamedTuple, Self

# A board without an RTC battery boots with a date in the past. Times outside this range are implausible.
MIN_UTC, MAX_UTC = 1_735_689_600, (1 << 32) - 1  # from 2025
YEAR_SECONDS = 365 * 86400
# The largest correction of a plausible time by an unconfirmed offset.
MAX_UNCONFIRMED_STEP_SECONDS = 5 * YEAR_SECONDS

type ClockSource = Literal["ntp", "gps", "system"]


def is_plausible_utc(utc: float) -> bool:
    return MIN_UTC <= utc <= MAX_UTC


class ClockOffset(NamedTuple):
    """Signed entries store this as a JSON array, so the order of the fields is part of the format."""

    seconds: float  # UTC minus uptime
    source: ClockSource = "system"
    is_provisional: bool = False  # from a GPS receiver that may yet correct itself

    @classmethod
    def parse(cls, values: Any) -> Self:
        return cls(float(values[0]), values[1], list(values[2:]) == [True])

    @property
    def is_confirmed(self) -> bool:
        return self.source != "system"

    @property
    def is_final(self) -> bool:
        """Whether no later offset of the same boot supersedes this one."""
        return self.is_confirmed and not self.is_provisional

    def to_utc(self, uptime: float) -> float | None:
        return uptime + self.seconds if is_plausible_utc(uptime + self.seconds) else None

    def is_superseded_by(self, later: ClockOffset) -> bool:
        return not self.is_final and (later.is_confirmed or not self.is_confirmed)

    def apply_correction(self, correction: ClockOffset | None, uptime: float) -> ClockOffset:
        """Return the more reliable of this offset and the boot's `correction`, for footage at `uptime`."""
        if correction is None or not self.is_superseded_by(correction):
            return self
        is_outlier = abs(correction.seconds - self.seconds) > MAX_UNCONFIRMED_STEP_SECONDS
        return self if is_outlier and not correction.is_confirmed and self.to_utc(uptime) else correction


def select_correction(best: ClockOffset | None, later: ClockOffset, uptime: float) -> ClockOffset | None:
    """A boot's correction is its first final offset, else its last from GPS, else its last plausible one."""
    is_kept = (best and not best.is_superseded_by(later)) or not later.to_utc(uptime)
    return best if is_kept else later
