"""Plans an export: its frame ranges, their offsets in the output, and the gaps between them."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

from mlvcd.errors import FormatError, MlvcdError, describe_error
from mlvcd.media.picture import VideoFormat
from mlvcd.playback.seeking import SeekableSegment
from mlvcd.playback.timeline import Selection, TimelineSegment, format_local_time
from mlvcd.units.formatting import format_duration
from mlvcd.units.size import Size

MIN_GAP_PERIODS = 1.5


class FrameRange(NamedTuple):
    """The frames of one segment from `first` up to, but excluding, `stop`."""

    segment: TimelineSegment
    video: VideoFormat
    first: int
    stop: int
    start: float  # on the timeline
    end: float
    offset: Fraction = Fraction(0)  # seconds into the export
    seconds: Fraction = Fraction(0)


class Gap(NamedTuple):
    """The field names are keys of `export --json`."""

    at: float  # seconds into the export
    start: float | None  # UTC
    seconds: float | None  # negative if the clock stepped back
    reboot: bool

    def __str__(self) -> str:
        length = (
            "unknown length" if self.seconds is None or self.seconds < 0 else format_duration(self.seconds)
        )
        since = f" from {format_local_time(self.start)}" if self.start else ""
        return f"a gap of {length}{since}{', over a reboot,' * self.reboot} is cut out at {self.at:.2f} s"


@dataclass
class ExportPlan:
    ranges: list[FrameRange] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def frame_count(self) -> int:
        return sum(span.stop - span.first for span in self.ranges)

    @property
    def seconds(self) -> float:
        return float(self.ranges[-1].offset + self.ranges[-1].seconds)

    @property
    def video(self) -> VideoFormat:
        """The output format: the largest width, height and frame rate of any range."""
        formats = [span.video for span in self.ranges]
        largest = max(formats, key=lambda video: video.size.width * video.size.height)
        size = Size(max(video.size.width for video in formats), max(video.size.height for video in formats))
        return replace(largest, size=size, fps=max(video.fps for video in formats))

    def add_range(self, span: FrameRange) -> None:
        offset = Fraction(0)
        if self.ranges:
            last = self.ranges[-1]
            period, interval = 1 / last.video.fps, span.start - last.end
            boots = last.segment.listed.summary.boot, span.segment.listed.summary.boot
            is_reboot = None not in boots and boots[0] != boots[1]
            if not is_reboot and last.video.fps < span.video.fps and -period < interval < 0:
                # Shorten the last frame at the parking rate, so that it ends where the full rate begins.
                last = self.ranges[-1] = last._replace(
                    seconds=last.seconds + max(Fraction(interval), 1 / span.video.fps - period)
                )
            offset = last.offset + last.seconds
            # Without a journal, a segment is dated only to the second.
            if is_reboot or abs(interval) > MIN_GAP_PERIODS * period + (None in boots):
                is_dated = last.segment.is_dated and span.segment.is_dated
                has_length = is_dated or not (is_reboot or None in boots)
                start = last.end if last.segment.is_dated else None
                self.gaps.append(Gap(float(offset), start, interval if has_length else None, is_reboot))
        self.ranges.append(span._replace(offset=offset, seconds=(span.stop - span.first) / span.video.fps))


def plan_export(selection: Selection) -> ExportPlan:
    plan = ExportPlan()
    for segment in selection.segments:
        try:
            with SeekableSegment(segment) as reader:
                first, stop = reader.find_frame(selection.start), reader.find_frame(selection.stop)
                if first < stop:
                    timestamps = reader.get_timestamp(first), reader.get_timestamp(stop - 1) + reader.period
                    plan.add_range(FrameRange(segment, reader.header.video, first, stop, *timestamps))
        except (FormatError, OSError) as error:
            plan.errors.append(describe_error(error))
    if not plan.ranges:
        raise MlvcdError(plan.errors[0] if plan.errors else "the time range contains no frame")
    return plan
