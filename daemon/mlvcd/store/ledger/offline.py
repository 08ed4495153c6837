"""Locks and unlocks events in a store that no recorder has open, such as a card in a laptop.

The device key is not available, so each change is written as an unsigned ledger page. The recorder signs the
change when it next opens the store.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlvcd.errors import UsageError
from mlvcd.store.events.event import Clip, Event, describe_missing_event
from mlvcd.store.layout import DIRECTORY_MODE, FILE_MODE, LEDGER_NAME, LOCK_BACKUP_NAME, acquire_write_lock
from mlvcd.store.ledger.entries import UnlockedEntry
from mlvcd.store.ledger.lock_backup import pack_changes, read_backup
from mlvcd.store.ledger.pages import get_page_path, get_page_salt, list_page_numbers, read_state
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.listing import ListedSegment
from mlvcd.store.log import json_lines
from mlvcd.store.log.json_lines import Entry
from mlvcd.util.atomic_file import write_atomically
from mlvcd.util.range_set import RangeSet


@contextmanager
def _append_unsigned_page(root: Path) -> Iterator[tuple[LedgerState, list[Entry]]]:
    with acquire_write_lock(root):
        entries: list[Entry] = []
        state = read_state(root)
        # The backup has the higher id if the ledger is damaged.
        state.last_event_id = max(state.last_event_id, read_backup(root).last_event_id)
        yield state, entries
        (root / LEDGER_NAME).mkdir(DIRECTORY_MODE, exist_ok=True)
        number = max(list_page_numbers(root), default=0) + 1
        with write_atomically(get_page_path(root, number), FILE_MODE) as temporary:
            temporary.write_bytes(
                b"".join(json_lines.pack_entry(get_page_salt(number), entry) for entry in entries)
            )
            owner = root.stat()
            for path in (root / LEDGER_NAME, temporary) if os.name == "posix" else ():
                with suppress(PermissionError):  # the recorder must be able to use files created by root
                    os.chown(path, owner.st_uid, owner.st_gid)
        backup = root / LOCK_BACKUP_NAME
        if backup.is_file(follow_symlinks=False):
            with suppress(OSError), backup.open("ab") as file:
                file.write(pack_changes(entries, (number, 0)))
                file.flush()
                os.fsync(file.fileno())


def lock_offline(
    root: Path,
    counters: Collection[int],
    pivot: ListedSegment,
    seconds: float,
    label: str | None,
    clip: Clip | None = None,
) -> int:
    with _append_unsigned_page(root) as (state, entries):
        event_id = state.last_event_id + 1
        event = Event.from_footage(
            event_id, label, RangeSet.of(counters), pivot.counter, pivot.summary, seconds
        )
        event.clip = clip
        entries.append(event.to_entry())
    return event.id


def unlock_offline(root: Path, event_id: int) -> None:
    with _append_unsigned_page(root) as (state, entries):
        if event_id not in state.events:
            raise UsageError(describe_missing_event(event_id))
        entries.append(UnlockedEntry(event_id, "asked").to_entry())
