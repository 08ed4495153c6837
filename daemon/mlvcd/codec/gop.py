"""GOP structure: schedules keyframes, long-term reference (LTR) marks and recovery frames."""

from dataclasses import dataclass
from typing import Final, final

from mlvcd.units.limits import DEFAULT_GOP, MAX_PERIOD_FRAMES, check_range

KEYFRAME: Final = 1
MARK: Final = 2  # this frame's reference also becomes the long-term one
RECOVERY: Final = 4  # predicted from the long-term reference


@dataclass(frozen=True)
class Gop:
    """The pattern of frame types. Positions count every record since the keyframe, drops included."""

    length: int = DEFAULT_GOP  # 0: keyframes only on demand
    ltr_start: int = 0
    ltr_period: int = 0  # 0: no long-term reference

    def __post_init__(self) -> None:
        check_range("gop", self.length, 0, MAX_PERIOD_FRAMES)
        check_range("ltr_start", self.ltr_start, 0, MAX_PERIOD_FRAMES)
        check_range("ltr_period", self.ltr_period, 0, MAX_PERIOD_FRAMES)

    def has_mark(self, after: int, position: int) -> bool:
        """Whether an LTR mark is scheduled in the positions (`after`, `position`]."""
        return self.ltr_period > 0 and (
            after < self.ltr_start <= position
            or position // self.ltr_period > max(after, self.ltr_start) // self.ltr_period
        )


@final
class GopScheduler:
    """Assigns frame types. A keyframe or mark that is due on a dropped frame moves to the next coded one."""

    def __init__(self, gop: Gop) -> None:
        self.gop = gop
        self.is_keyframe_requested = True
        self.position = 0
        self.last_coded = 0
        self.has_ltr = False

    def get_next_flags(self) -> int:
        gop = self.gop
        if self.is_keyframe_requested or 0 < gop.length <= self.position:
            return KEYFRAME
        if gop.has_mark(self.last_coded, self.position):
            return MARK | RECOVERY if self.has_ltr else MARK
        return 0

    def commit_frame(self, flags: int) -> None:
        if flags & KEYFRAME:
            self.is_keyframe_requested = self.has_ltr = False
            self.position = 0
        if flags & MARK:
            self.has_ltr = True
        self.last_coded = self.position
        self.position += 1

    def skip_frames(self, count: int) -> None:
        self.position += count
