"""Atomic writes: a crash leaves either the old file or the new one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlvcd.errors import UsageError


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` durable."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def quarantine_path(path: Path) -> None:
    """Rename an entry of the wrong type that occupies a path which the recorder needs."""
    path.rename(path.with_name(f"{path.name}.damaged-{secrets.token_hex(4)}"))


def check_distinct_paths(source: Path, output: Path) -> None:
    if source.exists() and output.exists() and source.samefile(output):
        raise UsageError(f"{output} is the input; choose another output")


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory whose contents move to `path`, absent or empty, on success."""
    target = path.resolve()
    temporary = (target if target.exists() else target.parent) / f".mlvcd-{secrets.token_hex(4)}.part"
    try:
        temporary.mkdir()
        yield temporary
        if temporary.parent == target:  # `target` may be a mount point or a working directory
            for entry in list(temporary.iterdir()):
                entry.rename(target / entry.name)
        else:
            temporary.rename(target)
        sync_directory(temporary.parent)
    except OSError as error:
        if temporary.name in str(error.filename):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def write_atomically(path: Path, mode: int = 0o666, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file beside `path`, which is renamed to `path` on success."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise UsageError(f"{path} exists and is not a regular file")
    temporary = target.with_name(f".mlvcd-{secrets.token_hex(4)}.part")
    try:
        # A replaced file keeps its permissions.
        temporary.touch(target.stat().st_mode & 0o777 | 0o600 if target.exists() else mode, exist_ok=False)
        yield temporary
        _sync_file(temporary)
        if overwrite:
            temporary.replace(target)
        else:
            target.hardlink_to(temporary)
        _sync_file(target)  # on FAT, the new directory entry has size 0 until this sync
        sync_directory(target.parent)
    except OSError as error:
        if error.filename is None or temporary.name in str(error.filename):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        if temporary.exists():
            temporary.unlink()
