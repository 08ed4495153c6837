"""Appends entries to the ledger, seals them, and rotates its pages."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from mlvcd.store.disk import Disk, FileAppender, retry_on_disk_full
from mlvcd.store.layout import DIRECTORY_MODE, LEDGER_NAME
from mlvcd.store.ledger.lock_backup import LockBackup
from mlvcd.store.ledger.pages import get_page_path, get_page_salt, list_page_numbers, read_ledger
from mlvcd.store.ledger.state import EMPTY_RANGE, LedgerPage
from mlvcd.store.log import json_lines
from mlvcd.store.log.attestations import attest_entry
from mlvcd.store.log.json_lines import Entry, LogEntry
from mlvcd.store.log.keys import DeviceKey
from mlvcd.store.log.seals import SealedLog
from mlvcd.util.atomic_file import quarantine_path

PAGE_BYTES = 64_000  # a page is rotated at this size, or at four times that of its snapshot if larger


class LedgerWriter:
    """An entry changes `state` immediately, and is durable after `commit`."""

    def __init__(self, root: Path, key: DeviceKey, disk: Disk, reclaim_space: Callable[[], bool]) -> None:
        self._root, self._key, self._disk = root, key, disk
        self.state, self._latest = read_ledger(root)
        self.is_new = self._latest is None
        self.initial_position = (self._latest.number, self._latest.signed_bytes) if self._latest else (0, 0)
        backup = self._backup = LockBackup(root, disk)
        # The backup is deleted first, since a deletion during a ledger write precedes its `deleted` entry.
        self._reclaim_space = lambda: backup.release_space() or reclaim_space()
        self._page_sizes = {
            number: get_page_path(root, number).lstat().st_size for number in list_page_numbers(root)
        }
        self._number = max(self._page_sizes, default=0)
        self.is_idle = False  # open, and not in the middle of a write
        self._log: SealedLog | None = None
        self._max_bytes = PAGE_BYTES
        self._pending: list[Entry] = []

    @property
    def byte_count(self) -> int:
        return sum(self._page_sizes.values()) + self._backup.byte_count

    def open(self) -> None:
        """Continue the newest page if it has this key and is fully sealed. Otherwise start a new page."""
        latest, self._latest = self._latest, None
        directory = self._root / LEDGER_NAME
        if directory.exists(follow_symlinks=False) and not directory.is_dir():
            quarantine_path(directory)
        retry_on_disk_full(lambda: directory.mkdir(DIRECTORY_MODE, exist_ok=True), self._reclaim_space)
        self._disk.sync_directory(self._root)
        if latest is None:
            self._rotate_page(None)
        elif latest.is_sealed and (latest.number, latest.key) == (self._number, self._key.public_key):
            file = FileAppender(
                self._disk, get_page_path(self._root, self._number), self._reclaim_space, is_new=False
            )
            self._log = SealedLog(file, get_page_salt(self._number), self._key, latest.data)
            self._max_bytes = max(PAGE_BYTES, 4 * len(json_lines.encode_json(self.state.to_entry())))
            file.sync()  # the previous recorder may have been killed before its sync
        else:
            if latest.key and latest.key != self._key.public_key:
                self.state.previous_keys[latest.key] = self.state.last_counter
            with get_page_path(self._root, latest.number).open("rb") as previous_page:
                self._disk.sync(previous_page.fileno())
            self._rotate_page((latest.number, hashlib.sha256(latest.data).hexdigest()))
        self.is_idle = True
        self.commit()  # recovered events must be durable before their backup is replaced
        self.is_idle = False
        self._backup.synchronize_events(self.state, self._get_position())
        self.is_idle = True

    def _get_position(self) -> tuple[int, int]:
        return self._number, self._log.file.byte_count if self._log else 0

    def record(self, entry: Entry | LogEntry) -> None:
        entry = attest_entry(entry.to_entry() if isinstance(entry, LogEntry) else entry, self._key)
        self.state.apply_entry(entry)
        self._pending.append(entry)

    def commit(self) -> None:
        while self._pending and self.is_idle and (log := self._log):  # `reclaim_space` may add entries
            self.is_idle = False
            entries, self._pending = self._pending, []
            log.append_entries(*entries)
            log.write_seal()
            self._page_sizes[self._number] = log.file.byte_count
            self.update_backup(entries)
            is_due = log.file.byte_count > self._max_bytes and not self._pending
            if is_due and self._disk.get_free_bytes(self._root) > self._max_bytes // 2:
                self._rotate_page((self._number, log.digest.hexdigest()))
            self.is_idle = True

    def update_backup(self, entries: Iterable[Entry] = ()) -> None:
        """Append the committed `entries`, or rewrite the backup if it is stale."""
        if self._pending:  # the state is ahead of the page
            self._backup.is_stale = True
        else:
            self._backup.append_changes(entries, self.state, self._get_position())

    def _rotate_page(self, previous: tuple[int, str] | None) -> None:
        state = self.state
        state.prune_history()
        if previous:
            state.pages[previous[0]] = LedgerPage(*state.page_range, previous[1])
        state.page_range = EMPTY_RANGE
        self.close()
        self._number += 1
        file = FileAppender(self._disk, get_page_path(self._root, self._number), self._reclaim_space)
        self._log = SealedLog(file, get_page_salt(self._number), self._key)
        self._log.append_entries({"type": "start", "key": self._key.public_key}, state.to_entry())
        self._log.write_seal()
        self._page_sizes[self._number] = file.byte_count
        self._max_bytes = max(PAGE_BYTES, 4 * file.byte_count)
        # Unreadable pages are kept for one more rotation, for diagnosis.
        obsolete = [n for n in self._page_sizes if n not in state.pages and previous and n < previous[0]]
        for number in obsolete:
            with suppress(IsADirectoryError):
                self._disk.remove(get_page_path(self._root, number))
            del self._page_sizes[number]
        if obsolete:
            self._disk.sync_directory(self._root / LEDGER_NAME)

    def close(self) -> None:
        log, self._log = self._log, None
        if log:
            log.file.close()
