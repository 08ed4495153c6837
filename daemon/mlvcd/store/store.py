"""A store, open for recording by any number of cameras."""

import hashlib
import logging
import os
import stat
import threading
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from mlvcd.errors import ModelError, StoreError, describe_error
from mlvcd.model.package import Model, get_package_name, pack_model, read_package
from mlvcd.store.catalog import SegmentCatalog
from mlvcd.store.disk import Disk, retry_on_disk_full
from mlvcd.store.layout import (
    DIRECTORY_MODE,
    MARKER_NAME,
    acquire_write_lock,
    get_segment_name,
    is_marker_valid,
    restore_marker,
)
from mlvcd.store.log import json_lines
from mlvcd.store.log.keys import DeviceKey
from mlvcd.store.recovery import recover_unclosed_segments
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.util.atomic_file import quarantine_path, write_atomically
from mlvcd.util.clock import Clock

log = logging.getLogger(__name__)


class Store:
    """Opening a store changes no existing segment. Once `fault` is set, only `close` may be called."""

    def __init__(
        self,
        root: Path,
        cameras: Collection[str],
        key: DeviceKey,
        policy: RetentionPolicy | None = None,
        clock: Clock | None = None,
        disk: Disk | None = None,
    ) -> None:
        self.root, self.key = root, key
        self.clock, self.disk = clock or Clock(), disk or Disk()
        self.fault: str | None = None
        self._counter_lock = threading.Lock()
        with ExitStack() as stack:
            self._marker = stack.enter_context(acquire_write_lock(root))
            self.catalog = SegmentCatalog(
                root, cameras, key, policy or RetentionPolicy(), self.clock, self.disk
            )
            stack.callback(self.catalog.ledger.close)
            result = recover_unclosed_segments(root, self.catalog, self.clock, self.disk)
            self._counter, self.links, self.hard_stop, self.recovered_event_ids = result
            self._record_file(
                root / MARKER_NAME, has_changed=self._repair_marker() or self.catalog.ledger.is_new
            )
            self._files = stack.pop_all()

    def _repair_marker(self) -> bool:
        """Returns whether the marker was rewritten. One that matches the ledger is kept, even if empty."""
        marker, expected = self.root / MARKER_NAME, self.catalog.ledger.state.files.get(MARKER_NAME)
        if expected == _hash_file(marker) or (expected is None and is_marker_valid(self.root)):
            return False
        log.warning("%s is damaged; writing it again", marker)
        try:
            restore_marker(self.root)
        except OSError as error:
            log.warning("cannot write %s", describe_error(error))
            return False
        return True

    def add_camera(self, name: str) -> None:
        """An unusable directory raises `StoreError` for this camera, and does not set `fault`."""
        directory = self.root / name
        self.check_present()
        try:
            if not directory.is_dir():
                retry_on_disk_full(lambda: directory.mkdir(DIRECTORY_MODE), self.catalog.reclaim_space)
                self.disk.sync_directory(self.root)
        except OSError as error:
            raise StoreError(f"cannot write {describe_error(error)}") from None
        if not os.access(directory, os.W_OK | os.X_OK):
            raise StoreError(f"cannot write {directory}: it is read-only, or belongs to another user")
        if name not in self.catalog.inventory.cameras:
            self.catalog.inventory.cameras.append(name)

    def save_decoder(self, model: Model) -> None:
        """Write the model's decoder package to the store, so that any later version can decode it."""
        path = self.root / get_package_name(model.id)
        expected_hash = self.catalog.ledger.state.files.get(path.name)
        if path.exists(follow_symlinks=False) and not path.is_file(follow_symlinks=False):
            quarantine_path(path)
        if path.exists():
            try:
                if expected_hash is None:
                    read_package(path)
                elif expected_hash != _hash_file(path):
                    raise ModelError(f"{path} has changed")
            except (ModelError, OSError) as error:
                log.warning("%s; writing it again", describe_error(error))
                path.unlink()  # on a small disk, space for a second copy would cost footage
            else:
                return self._record_file(path, has_changed=False)
        package = pack_model(model, with_encoder=False)

        def write_package() -> None:
            with write_atomically(path) as temporary:
                temporary.write_bytes(package)

        retry_on_disk_full(write_package, self.catalog.reclaim_space)
        return self._record_file(path, has_changed=True)

    def _record_file(self, path: Path, has_changed: bool) -> None:
        if has_changed or path.name not in self.catalog.ledger.state.files:
            self.catalog.record_file(path.name, _hash_file(path))
        shared_files = self.root / MARKER_NAME, *self.root.glob("model-*.zip")
        self.catalog.inventory.shared_bytes = sum(map(_get_file_size, shared_files))
        self.catalog.flush_notifications()

    def allocate_segment(self, camera: str) -> tuple[int, Path]:
        """Returns the counter and the path of a new segment. Names that exist already are skipped."""
        self.check_present()
        while True:
            with self._counter_lock:
                counter = self._counter = self._counter + 1
            path = self.root / camera / get_segment_name(counter)
            if not (os.path.lexists(path) or os.path.lexists(path.with_suffix(json_lines.JOURNAL_SUFFIX))):
                return counter, path

    def check_present(self) -> None:
        """Needed because open files still accept writes after an unmount or a directory deletion."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(os.fstat(self._marker.fileno()), (self.root / MARKER_NAME).stat()):
                return
        raise StoreError(f"{self.root} no longer exists; is the card still mounted?")

    def set_fault(self, error: OSError | StoreError) -> StoreError:
        cause = f"cannot write {describe_error(error)}" if isinstance(error, OSError) else str(error)
        self.fault = self.fault or cause
        return StoreError(self.fault)

    def close(self) -> None:
        with self._files:
            if self.fault is None:
                self.catalog.flush_notifications()


def _get_file_size(path: Path) -> int:
    """Returns 0 unless `path` is a regular file."""
    with suppress(OSError):
        status = path.lstat()
        return status.st_size if stat.S_ISREG(status.st_mode) else 0
    return 0


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
