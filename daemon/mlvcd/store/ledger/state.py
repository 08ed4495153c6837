"""The state that results from applying the ledger's entries in order. This module does no I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from mlvcd.store.events.event import Event
from mlvcd.store.log.attestations import get_subject
from mlvcd.store.log.json_lines import Entry
from mlvcd.util.clock_offset import ClockOffset
from mlvcd.util.range_set import RangeSet

EMPTY_RANGE = (1, 0)


class LedgerPage(NamedTuple):
    """A previous page: the counter range of its `ended` entries, and its hash. Stored as an array."""

    first: int
    last: int
    sha256: str


class BootRecord(NamedTuple):
    """A boot's lowest possible segment counter, and its clock correction. Stored as an array."""

    first_counter: int
    correction: ClockOffset

    @classmethod
    def parse(cls, first_counter: int, clock: object) -> Self:
        return cls(int(first_counter), ClockOffset.parse(clock))


@dataclass
class LedgerState:
    first_counter: int = 1  # segments with lower counters predate the ledger
    last_counter: int = 0
    retained: RangeSet = field(default_factory=RangeSet)  # recorded, and not deleted by the recorder
    last_closed: dict[str, int] = field(default_factory=dict)  # the counter of each one's last closed segment
    events: dict[int, Event] = field(default_factory=dict)
    last_event_id: int = 0
    last_hard_stop: int = 0  # the pivot of the newest hard-stop event, even if that is unlocked
    boots: dict[str, BootRecord] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of the marker and of each decoder
    previous_keys: dict[str, int] = field(default_factory=dict)  # each previous public key's last counter
    pages: dict[int, LedgerPage] = field(default_factory=dict)
    attestations: dict[str, str] = field(default_factory=dict)  # by subject
    page_range: tuple[int, int] = EMPTY_RANGE  # counters of the `ended` entries on the current page

    def get_correction(self, boot: str | None) -> ClockOffset | None:
        return self.boots[boot].correction if boot in self.boots else None

    def to_entry(self) -> Entry:
        """The keys and their order are part of the signed format."""
        return {
            "type": "state",
            "first": self.first_counter,
            "newest": self.last_counter,
            "kept": self.retained.get_ranges(),
            "cameras": self.last_closed,
            "events": [event.to_entry() for event in self.events.values()],
            "last_event": self.last_event_id,
            "last_hard_stop": self.last_hard_stop,
            "boots": self.boots,
            "files": self.files,
            "keys": self.previous_keys,
            "pages": self.pages,
            "attestations": self.attestations,
        }

    def _load_snapshot(self, entry: Entry) -> None:
        self.first_counter, self.last_counter = int(entry["first"]), int(entry["newest"])
        self.last_event_id, self.retained = int(entry["last_event"]), RangeSet(entry["kept"])
        self.page_range = EMPTY_RANGE
        self.last_hard_stop = int(entry.get("last_hard_stop", 0))
        self.last_closed = {name: int(counter) for name, counter in entry["cameras"].items()}
        self.previous_keys = {key: int(counter) for key, counter in entry["keys"].items()}
        self.files = dict(entry["files"].items())
        self.attestations = dict(entry.get("attestations", {}).items())
        self.events = {event.id: event for event in map(Event.parse, entry["events"])}
        self.boots = {boot: BootRecord.parse(*fields) for boot, fields in entry["boots"].items()}
        self.pages = {int(n): LedgerPage(int(a), int(b), sha) for n, (a, b, sha) in entry["pages"].items()}

    def apply_entry(self, entry: Entry) -> None:
        if "attestation" in entry:
            self.attestations[get_subject(entry)] = str(entry["attestation"])
        match entry["type"]:
            case "state":
                self._load_snapshot(entry)
            case "began" | "ended":
                counter, camera = int(entry["segment"]), str(entry["camera"])
                self.retained.add(counter)
                self.last_counter = max(self.last_counter, counter)
                self.last_closed.setdefault(camera, 0)
                if entry["type"] == "ended":
                    self.last_closed[camera] = max(self.last_closed[camera], counter)
                    first, last = self.page_range
                    self.page_range = min(first, counter) if first <= last else counter, max(last, counter)
            case "deleted":
                for first, last in entry["segments"]:
                    self.retained.discard(first, last)
            case "event":
                event = Event.parse(entry)
                self.events[event.id] = event
                self.last_event_id = max(self.last_event_id, event.id)
                if event.trigger == "hard-stop":
                    self.last_hard_stop = max(self.last_hard_stop, event.pivot)
            case "unlocked":
                self.events.pop(entry["event"], None)
            case "clock":
                self.boots[entry["boot"]] = BootRecord.parse(entry["first"], entry["clock"])
            case "file":
                self.files[str(entry["name"])] = entry["sha256"]

    def prune_history(self) -> None:
        """Remove the pages, keys, boots and attestations that refer only to deleted segments."""
        kept, last = self.retained, self.last_counter
        self.pages = {n: page for n, page in self.pages.items() if kept.overlaps(page.first, page.last)}
        self.previous_keys = {
            key: newest for key, newest in self.previous_keys.items() if kept.overlaps(0, newest)
        }
        for index, (name, boot) in enumerate(reversed(list(self.boots.items()))):
            if index and not kept.overlaps(boot.first_counter, last):
                del self.boots[name]
            last = boot.first_counter - 1
        current: dict[str, Iterable[object]] = {"event": self.events, "clock": self.boots, "file": self.files}
        subjects = {f"{kind} {name}" for kind, names in current.items() for name in names}
        self.attestations = {key: value for key, value in self.attestations.items() if key in subjects}
