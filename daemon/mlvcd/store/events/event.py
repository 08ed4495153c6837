"""Events, which lock segments against deletion, and the order in which locks are evicted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from mlvcd.errors import UsageError
from mlvcd.store.log.json_lines import Entry
from mlvcd.store.segments.entries import EventEntry
from mlvcd.store.segments.summary import SegmentSummary
from mlvcd.util.clock_offset import ClockOffset
from mlvcd.util.range_set import RangeSet

type Trigger = Literal["manual", "button", "braking", "hard-stop", "motion"]
# A hard stop of a moving vehicle has the priority of braking.
TRIGGER_PRIORITIES: dict[Trigger, int] = {"manual": 4, "button": 4, "braking": 3, "hard-stop": 2, "motion": 1}
MAX_EVENTS = 1000
MAX_CLIP_SECONDS = 1e10


class Clip(NamedTuple):
    """The exact range that a user locked, in seconds before and after the event's time."""

    before: float
    after: float

    @classmethod
    def parse(cls, before: object, after: object) -> Self:
        return cls(_parse_seconds("before", before), _parse_seconds("after", after))


class FootageRange(NamedTuple):
    """A request to lock the segments `first` to `last`, with the event at `seconds` into `segment`."""

    first: int
    last: int
    segment: int
    seconds: float
    clip: Clip | None = None

    @classmethod
    def parse(cls, value: object) -> Self:
        match value:
            case {"first": int(first), "last": int(last), "segment": int(pivot), "seconds": seconds, **rest}:
                clip = Clip.parse(rest.get("before"), rest.get("after")) if rest else None
                return cls(first, last, pivot, _parse_seconds("seconds", seconds), clip)
        raise UsageError('"footage" needs the numbers "first", "last", "segment" and "seconds"')

    def to_json(self) -> Entry:
        fields = {"first": self.first, "last": self.last, "segment": self.segment, "seconds": self.seconds}
        return fields | ({"before": self.clip.before, "after": self.clip.after} if self.clip else {})


def _parse_seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < MAX_CLIP_SECONDS:
        raise UsageError(f'"{name}" must be a number from 0 to {MAX_CLIP_SECONDS:g}, not {value!r:.40}')
    return float(value)


def parse_trigger(value: object) -> Trigger:
    for trigger in TRIGGER_PRIORITIES:
        if trigger == value:
            return trigger
    raise ValueError(f"unknown trigger {value!r:.40}")


@dataclass
class Event:
    id: int
    trigger: Trigger
    label: str | None
    boot: str
    uptime: float  # the event's time
    clock: ClockOffset
    pivot: int  # the newest segment at that time
    # Segments that begin before this time join the event. A reboot in the window moves it to the new boot.
    end_boot: str
    end_uptime: float
    segments: RangeSet = field(default_factory=RangeSet)
    clip: Clip | None = None
    is_moving: bool = False  # for a hard stop: GPS showed that the vehicle was moving

    @classmethod
    def parse(cls, entry: Entry) -> Self:
        event = cls(
            int(entry["id"]),
            parse_trigger(entry["trigger"]),
            entry["label"],
            str(entry["boot"]),
            float(entry["uptime"]),
            ClockOffset.parse(entry["clock"]),
            int(entry["pivot"]),
            str(entry["until_boot"]),
            float(entry["until"]),
            RangeSet(entry["segments"]),
            Clip.parse(*entry["clip"]) if entry.get("clip") else None,
            entry.get("moving") is True,
        )
        times = event.uptime + event.end_uptime + event.clock.seconds
        if not (isinstance(event.label, str | None) and math.isfinite(times) and 0 < event.id < 10**18):
            raise ValueError("the event has an invalid id, label or time")
        return event

    @classmethod
    def from_footage(
        cls,
        event_id: int,
        label: str | None,
        segments: RangeSet,
        pivot: int,
        summary: SegmentSummary,
        seconds: float,
    ) -> Self:
        """A manual event in the past, at `seconds` into the segment `pivot`, which `summary` describes."""
        boot, uptime = summary.boot or "", summary.uptime + seconds
        return cls(event_id, "manual", label, boot, uptime, summary.clock, pivot, "", 0.0, segments)

    def to_entry(self) -> Entry:
        """The keys and their order are part of the signed format."""
        identity = {"type": "event", "id": self.id, "trigger": self.trigger, "label": self.label}
        time = {"boot": self.boot, "uptime": self.uptime, "clock": self.clock, "pivot": self.pivot}
        extent = {
            "until_boot": self.end_boot,
            "until": self.end_uptime,
            "segments": self.segments.get_ranges(),
        }
        return {**identity, **time, **extent, "clip": self.clip, "moving": self.is_moving}

    def build_journal_entry(self) -> EventEntry:
        ranges = tuple(self.segments.get_ranges())
        return EventEntry(event=self.id, trigger=self.trigger, label=self.label, segments=ranges, frame=0)

    def get_utc(self, correction: ClockOffset | None) -> float | None:
        return self.clock.apply_correction(correction, self.uptime).to_utc(self.uptime)

    @property
    def priority(self) -> tuple[int, int]:
        return TRIGGER_PRIORITIES["braking" if self.is_moving else self.trigger], self.id

    def __str__(self) -> str:
        return f"event {self.id} ({self.trigger})"


def describe_missing_event(event_id: int) -> str:
    return f"there is no event {event_id}; `mlvcd list STORE` shows them"


def list_locked_segments(events: Iterable[Event]) -> list[int]:
    """In eviction order: lowest priority first, then the oldest event, then the farthest from its pivot.

    A segment that several events lock belongs to the event with the highest priority.
    """
    counters: list[int] = []
    covered = RangeSet()
    for event in sorted(events, key=lambda event: event.priority, reverse=True):
        exclusive = event.segments.subtract(covered)
        counters += sorted(exclusive, key=lambda counter: (abs(counter - event.pivot), -counter))
        for first, last in exclusive.get_ranges():
            covered.add(first, last)
    return counters[::-1]
