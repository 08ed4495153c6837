"""Schemas of the ledger's entries. Field names and their order are part of the signed format.

`Event.to_entry` and `LedgerState.to_entry` define the other two. `LedgerState` coerces values instead of
validating them against these structs, so that damage discards as few entries as possible.
"""

from mlvcd.store.log.json_lines import LogEntry
from mlvcd.util.clock_offset import ClockOffset


class BeganEntry(LogEntry, tag="began"):
    segment: int
    camera: str


class EndedEntry(BeganEntry, tag="ended"):
    bytes: int
    frames: int
    seconds: float
    boot: str | None
    uptime: float
    clock: ClockOffset
    link: str


class DeletedEntry(LogEntry, tag="deleted"):
    segments: list[tuple[int, int]]
    reason: str
    utc: int | None


class UnlockedEntry(LogEntry, tag="unlocked"):
    event: int
    reason: str


class ClockEntry(LogEntry, tag="clock"):
    boot: str
    first: int
    clock: ClockOffset


class FileEntry(LogEntry, tag="file"):
    name: str
    sha256: str
