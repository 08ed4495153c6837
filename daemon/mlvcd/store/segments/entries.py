"""Schemas of a journal's entries. Field names and their order are part of the signed format."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from mlvcd.store.log.json_lines import LogEntry, find_header_copy, unpack_entry
from mlvcd.store.log.seals import SealEntry

# The bounds keep a reader's floating-point arithmetic from overflowing.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Nanoseconds = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class SegmentLink(Struct, rename={"counter": "segment", "sha256": "link"}):
    counter: int
    sha256: str


class StartEntry(LogEntry, tag="start"):
    """Journals of release 0.1.0 lack `segment`, `previous` and `key`."""

    header: str = ""
    camera: str = ""
    boot: str | None = None
    segment: int = 0
    previous: SegmentLink | None = None
    key: str = ""

    def get_predecessor(self) -> SegmentLink | None:
        return self.previous if self.previous and 0 < self.previous.counter < self.segment else None


class AnchorEntry(LogEntry, tag="clock"):
    frame: Count
    monotonic_ns: Nanoseconds
    utc_ns: Nanoseconds
    source: str = "system"
    provisional: bool | UnsetType = UNSET


class KeyframeEntry(LogEntry, tag="idr"):
    frame: Count


class GpsEntry(LogEntry, tag="gps", kw_only=True):
    latitude: float
    longitude: float
    speed: float | None
    course: float | None = None
    delay: Annotated[float, Meta(ge=0, le=1e9)] | UnsetType = UNSET
    frame: Count


class EventEntry(LogEntry, tag="event", kw_only=True):
    event: Annotated[int, Meta(gt=0, lt=10**18)]
    trigger: str
    label: str | None
    segments: tuple[tuple[int, int], ...] = ()
    frame: Count


class SegmentSealEntry(SealEntry, tag="seal"):
    bytes: Count
    frames: Count


class EndEntry(LogEntry, tag="end"):
    frames: Count
    reason: str = ""


type QueuedEntry = GpsEntry | EventEntry  # the writer replaces `frame` with the next record's number


def parse_start_entry(data: bytes) -> StartEntry:
    """The `start` entry of a journal, or one with the defaults. Its signature is not checked."""
    entry = unpack_entry(find_header_copy(data) or b"", data[: data.find(b"\n") + 1])
    return StartEntry.parse(entry) or StartEntry()
