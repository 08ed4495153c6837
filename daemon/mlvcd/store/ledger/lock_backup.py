"""A second, unsigned copy of the ledger's events, so that damage to the ledger loses no lock.

Each entry has the ledger position at which it was committed. Entries that are ahead of the ledger were lost
from it. The copy is written after the ledger is synced, so after a power cut it can only be behind.
"""

import logging
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlvcd.errors import describe_error
from mlvcd.store.disk import Disk, FileAppender
from mlvcd.store.events.event import Event
from mlvcd.store.layout import LOCK_BACKUP_NAME
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.log import json_lines
from mlvcd.store.log.json_lines import Entry

log = logging.getLogger(__name__)

BACKUP_SALT = b"mlvcd locks"
MIN_COMPACTION_BYTES = 4000

type LedgerPosition = tuple[int, int]  # a page number, and that page's length in bytes


@dataclass
class BackupContent:
    is_intact: bool = False
    byte_count: int = 0
    last_event_id: int = 0
    # By event id: the position of its last change, and the event, or None once it is unlocked.
    changes: dict[int, tuple[LedgerPosition, Event | None]] = field(default_factory=dict)


def read_backup(root: Path) -> BackupContent:
    data = b""
    with suppress(OSError):
        data = json_lines.read_file(root / LOCK_BACKUP_NAME)
    content, parsed_count = BackupContent(byte_count=len(data)), 0
    for entry in json_lines.iterate_entries(data, BACKUP_SALT):
        with suppress(*json_lines.MALFORMED_ERRORS):
            if entry["type"] == "start":
                event_id = int(entry["last_event"])
            else:
                event = Event.parse(entry) if entry["type"] == "event" else None
                event_id, (page, length) = event.id if event else int(entry["event"]), entry["position"]
                content.changes[event_id] = (int(page), int(length)), event
            content.last_event_id, parsed_count = max(content.last_event_id, event_id), parsed_count + 1
    is_framed = data.startswith(json_lines.START_PREFIX) and data.endswith(b"\n")
    content.is_intact = is_framed and parsed_count == data.count(b"\n")
    return content


def pack_changes(entries: Iterable[Entry], position: LedgerPosition) -> bytes:
    changes = (entry for entry in entries if entry["type"] in ("event", "unlocked"))
    return b"".join(json_lines.pack_entry(BACKUP_SALT, {**entry, "position": position}) for entry in changes)


class LockBackup:
    """Write failures are logged, and never stop the recording or delete footage."""

    def __init__(self, root: Path, disk: Disk) -> None:
        self.byte_count = 0
        self.is_stale = False  # the file was deleted, or could not be written
        self._root, self._path, self._disk = root, root / LOCK_BACKUP_NAME, disk
        self._compaction_bytes = 0  # at this size the file is rewritten

    def synchronize_events(self, state: LedgerState, position: LedgerPosition) -> None:
        """Rewrite the file unless it holds exactly the events of `state`."""
        content = read_backup(self._root)
        saved = {event_id: event.to_entry() for event_id, (_, event) in content.changes.items() if event}
        is_ahead = any(changed > position for changed, _ in content.changes.values())
        expected = {event.id: event.to_entry() for event in state.events.values()}
        if content.is_intact and not is_ahead and saved == expected:
            self.byte_count = content.byte_count
            self._set_compaction_size(len(pack_changes(saved.values(), position)))
        else:
            self._rewrite_file(state, position)

    def append_changes(self, entries: Iterable[Entry], state: LedgerState, position: LedgerPosition) -> None:
        """`entries` were committed at `position`, and `state` is the result."""
        if (lines := pack_changes(entries, position)) or self.is_stale:
            if self.byte_count < self._compaction_bytes and not self.is_stale:
                with suppress(OSError):
                    self._write_lines(lines, is_new=False)
                    return
            self._rewrite_file(state, position)

    def release_space(self) -> bool:
        """Delete the file to free space for the ledger on a full disk. Returns False if it is absent."""
        if not self._path.is_file(follow_symlinks=False):
            return False
        self._disk.remove(self._path)
        self.is_stale, self.byte_count, self._compaction_bytes = True, 0, 0
        return True

    def _rewrite_file(self, state: LedgerState, position: LedgerPosition) -> None:
        """Not atomic, which is safe because the ledger has just been synced."""
        start = json_lines.pack_entry(BACKUP_SALT, {"type": "start", "last_event": state.last_event_id})
        lines = start + pack_changes((event.to_entry() for event in state.events.values()), position)
        log_level = logging.DEBUG if self.is_stale else logging.WARNING
        self.is_stale, self._compaction_bytes = True, 0
        try:
            if self._path.exists(follow_symlinks=False):
                self._disk.remove(self._path)
            self._write_lines(lines, is_new=True)
            self._set_compaction_size(len(lines))
            self.is_stale = False
        except OSError as error:
            log.log(log_level, "cannot write the lock backup: %s", describe_error(error))

    def _set_compaction_size(self, live_bytes: int) -> None:
        self._compaction_bytes = max(MIN_COMPACTION_BYTES, 4 * live_bytes)

    def _write_lines(self, lines: bytes, is_new: bool) -> None:
        with closing(FileAppender(self._disk, self._path, lambda: False, is_new)) as file:
            file.append(lines)
            file.sync()
            self.byte_count = file.byte_count
