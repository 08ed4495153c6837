"""Reads the ledger: a series of pages in the journal's format.

Each page begins with a snapshot of the state, so the newest page alone gives the current state. Older pages
are history, and an index of the segments that were closed while they were current.
"""

import errno
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlvcd.store.layout import CLOCKS_NAME, LEDGER_NAME, is_store, list_cameras, list_segment_counters
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.log import json_lines
from mlvcd.store.log.json_lines import Entry
from mlvcd.store.log.seals import check_seals
from mlvcd.util.clock_offset import ClockOffset
from mlvcd.util.range_set import RangeSet

# Events that claim more segments than this in total are checked against the files, to bound time and memory.
MAX_UNCHECKED_SEGMENTS = 100_000
_PAGE_NAME = re.compile(r"([0-9]{8})\.jsonl")


def get_page_path(root: Path, number: int) -> Path:
    return root / LEDGER_NAME / f"{number:08d}.jsonl"


def get_page_salt(number: int) -> bytes:
    return b"mlvcd ledger %d" % number


def list_page_numbers(root: Path) -> list[int]:
    with suppress(FileNotFoundError, NotADirectoryError):
        matches = (_PAGE_NAME.fullmatch(path.name) for path in (root / LEDGER_NAME).iterdir())
        return sorted(int(match[1]) for match in matches if match)
    return []


def read_page(root: Path, number: int) -> bytes:
    """A page on a bad sector reads as empty, as a missing page does."""
    try:
        return json_lines.read_file(get_page_path(root, number))
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG, errno.ELOOP):
            raise
        return b""


class SignedPage(NamedTuple):
    number: int
    key: str | None
    data: bytes
    signed_bytes: int

    @property
    def is_sealed(self) -> bool:
        return self.signed_bytes == len(self.data)


def read_ledger(root: Path) -> tuple[LedgerState, SignedPage | None]:
    """Returns the current state, and the newest page that has a signed snapshot."""
    state, latest = LedgerState(), None
    entries: list[Entry] = []
    for number in reversed(list_page_numbers(root)):
        data, salt = read_page(root, number), get_page_salt(number)
        page = check_seals(data, salt)
        # Lock changes apply even without a valid seal, so that damage to a page loses no lock.
        entries[:0] = json_lines.iterate_entries(data[page.length :], salt, "event", "unlocked")
        if any(entry.get("type") == "state" for entry in page.entries):
            entries[:0], latest = page.entries, SignedPage(number, page.key, data, page.length)
            break
    for entry in entries:
        with suppress(*json_lines.MALFORMED_ERRORS):
            state.apply_entry(entry)
    if sum(event.segments.count_members() for event in state.events.values()) > MAX_UNCHECKED_SEGMENTS:
        present = RangeSet.of(
            sorted(c for name in list_cameras(root) for c in list_segment_counters(root / name))
        )
        for event in state.events.values():
            event.segments = event.segments.intersect(present)
    return state, latest


def read_state(root: Path) -> LedgerState:
    return read_ledger(root)[0]


def read_corrections(root: Path, state: LedgerState | None = None) -> dict[str, ClockOffset]:
    """Clock corrections by boot id. A directory of copied segments has them in a file, not in a ledger."""
    if is_store(root):
        return {name: boot.correction for name, boot in (state or read_state(root)).boots.items()}
    with suppress(*json_lines.MALFORMED_ERRORS):
        return {
            boot: ClockOffset.parse(clock)
            for boot, clock in json.loads(json_lines.read_file(root / CLOCKS_NAME)).items()
        }
    return {}
