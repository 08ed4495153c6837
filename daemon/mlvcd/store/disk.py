"""The recorder's file system calls, which tests replace. Written data is durable only after a sync."""

import errno
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mlvcd.store.layout import FILE_MODE
from mlvcd.util.atomic_file import sync_directory


class Disk:
    def open(self, path: Path, is_new: bool) -> int:
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if is_new else 0)
        return os.open(path, flags, FILE_MODE)

    def write(self, descriptor: int, data: memoryview) -> int:
        return os.write(descriptor, data)

    def sync(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def sync_directory(self, directory: Path) -> None:
        sync_directory(directory)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def get_free_bytes(self, directory: Path) -> int:
        return shutil.disk_usage(directory).free

    def get_total_bytes(self, directory: Path) -> int:
        return shutil.disk_usage(directory).total


def retry_on_disk_full[T](action: Callable[[], T], reclaim_space: Callable[[], bool]) -> T:
    """Retry `action` while it fails for lack of space and `reclaim_space` succeeds.

    FAT also reports ENOSPC when a directory has no free entries.
    """
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not reclaim_space():
                raise


class FileAppender:
    """An append-only file under its final name. Failures raise `OSError` with `filename` set."""

    def __init__(
        self, disk: Disk, path: Path, reclaim_space: Callable[[], bool], is_new: bool = True
    ) -> None:
        self.path = path
        self._disk = disk
        self._reclaim_space = reclaim_space
        self._descriptor = retry_on_disk_full(partial(disk.open, path, is_new), reclaim_space)
        self._is_dirty = self._is_directory_dirty = True
        self.byte_count = os.fstat(self._descriptor).st_size

    def append(self, data: bytes) -> None:
        self._is_dirty = True
        remaining = memoryview(data)
        try:
            while remaining:
                count = retry_on_disk_full(
                    partial(self._disk.write, self._descriptor, remaining), self._reclaim_space
                )
                self.byte_count += count
                remaining = remaining[count:]
        except OSError as error:
            error.filename = str(self.path)
            raise

    def sync(self) -> None:
        try:
            if self._is_dirty:
                self._disk.sync(self._descriptor)
                self._is_dirty = False
                if not os.fstat(self._descriptor).st_nlink:
                    raise OSError(errno.ENOENT, "the file was deleted while it was being written")
            if self._is_directory_dirty:
                self._disk.sync_directory(self.path.parent)
                self._is_directory_dirty = False
        except OSError as error:
            error.filename = str(self.path)
            raise

    def close(self) -> None:
        os.close(self._descriptor)
