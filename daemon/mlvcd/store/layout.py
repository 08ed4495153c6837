"""A store's file names, marker and write lock. Segments are ordered by counter, never by the clock."""

import json
import os
import re
import sys
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mlvcd.errors import StoreError, UsageError
from mlvcd.store.log import json_lines
from mlvcd.util.atomic_file import quarantine_path, sync_directory, write_atomically

STORE_FORMAT = 1
MARKER_NAME = "mlvcd-store.json"
LEDGER_NAME = "ledger.d"  # no camera's name has a dot
LOCK_BACKUP_NAME = "locks.jsonl"
CLOCKS_NAME = "clocks.json"  # in a directory of copies, in place of the ledger
DIRECTORY_MODE, FILE_MODE = 0o750, 0o640  # footage is not world-readable
SEGMENT_SUFFIX = ".mlvc"
MAX_CAMERA_NAME_LENGTH = 32
_CAMERA_NAME = re.compile(r"\w[\w-]*")
_MARKER_ABOUT = "Recordings by mlvcd. To play one: mlvcd decode SEGMENT.mlvc OUT.mp4"
MARKER_CONTENT = json.dumps({"format": STORE_FORMAT, "about": _MARKER_ABOUT}, indent=2).encode() + b"\n"
SEGMENT_FILE_PATTERN = re.compile(r"([0-9]{8}|[1-9][0-9]{8,17})\.(mlvc|journal)")


class NewerStoreError(StoreError):
    pass


def get_segment_name(counter: int) -> str:
    return f"{counter:08d}{SEGMENT_SUFFIX}"


def normalize_camera_name(name: str) -> str:
    """The NFC form of a name, however a keyboard or a file system has encoded it.

    macOS lists directories in NFD. FAT that is mounted without `utf8` stores each byte as Latin-1.
    """
    if not name.isascii():
        name = unicodedata.normalize("NFC", name)
        with suppress(UnicodeError):
            name = unicodedata.normalize("NFC", name.encode("latin-1").decode())
    return name


def _is_camera_name(name: str) -> bool:
    """`name` is normalized. Combining marks remain in NFC in many scripts, and `\\w` excludes them."""
    letters = name[:1] + "".join(c for c in name[1:] if not unicodedata.category(c).startswith("M"))
    return len(name) <= MAX_CAMERA_NAME_LENGTH and _CAMERA_NAME.fullmatch(letters) is not None


def check_camera_name(name: str) -> str:
    """Returns the name of the camera's directory: normalized, and with hyphens in place of spaces.

    A directory name with a space is never a camera's, so "front copy" and "New folder" are ignored.
    """
    normalized = "-".join(normalize_camera_name(name).split())
    if not _is_camera_name(normalized):
        raise UsageError(
            f"the camera name {name!r} must be 1 to {MAX_CAMERA_NAME_LENGTH} letters, digits, spaces, - or _"
        )
    return normalized


def list_cameras(root: Path) -> list[str]:
    """The directories with valid camera names, as the file system encodes them."""
    with os.scandir(root) as entries:
        names = (entry.name for entry in entries if os.path.isdir(entry))  # noqa: PTH112
        return sorted(name for name in names if _is_camera_name(normalize_camera_name(name)))


def list_segment_counters(directory: Path) -> list[int]:
    """In ascending order. Symbolic links, and unreadable directories of other users, are ignored."""
    try:
        with os.scandir(directory) as entries:
            names = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
    except PermissionError:
        if directory.stat().st_uid == (directory.parent / MARKER_NAME).stat().st_uid:
            raise
        return []
    matches = (SEGMENT_FILE_PATTERN.fullmatch(name) for name in names if name.endswith(SEGMENT_SUFFIX))
    return sorted(int(match[1]) for match in matches if match)


def is_store(directory: Path) -> bool:
    """True even if the marker is missing. False for a directory of copies."""
    return (directory / MARKER_NAME).exists() or (directory / LEDGER_NAME).exists()


def _parse_format(content: bytes) -> int | None:
    """None if the marker is damaged. One flipped bit in the digit is damage, and not a newer format."""
    difference = int.from_bytes(content) ^ int.from_bytes(MARKER_CONTENT)
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        version = json.loads(content)["format"]
        if isinstance(version, int) and version >= STORE_FORMAT and difference.bit_count() != 1:
            return version
    return None


def _has_ledger(root: Path) -> bool:
    """Whether `root` has a ledger page or a lock backup. Exported originals have neither."""
    return any((root / LEDGER_NAME).glob("[0-9]*.jsonl")) or (root / LOCK_BACKUP_NAME).is_file()


def _has_segments(root: Path) -> bool:
    return root.is_dir() and any(list_segment_counters(root / name) for name in list_cameras(root))


def check_marker(root: Path) -> None:
    """A damaged or missing marker is accepted if other files show that `root` is a store."""
    marker = root / MARKER_NAME
    if not marker.is_file():
        if not _has_ledger(root):
            raise StoreError(f"{root} is not a store; mount the card, or create it with: mlvcd init {root}")
        return
    content = json_lines.read_file(marker)
    version = _parse_format(content)
    if version is None:
        # A power cut can leave a new marker empty on FAT, and bit errors keep its length.
        is_recognizable = not content.strip(b"\0") or len(content) == len(MARKER_CONTENT)
        if not (is_recognizable or _has_ledger(root) or _has_segments(root)):
            raise StoreError(f"{marker} is damaged; delete it and run: mlvcd init {root}")
    elif version != STORE_FORMAT:
        raise NewerStoreError(
            f"{root} has store format {version}; this version of mlvcd writes format {STORE_FORMAT}"
        )


def restore_marker(root: Path) -> None:
    """In place, because the writer's file lock is on this inode."""
    with os.fdopen(os.open(root / MARKER_NAME, os.O_WRONLY | os.O_NOFOLLOW), "wb") as marker:
        marker.write(MARKER_CONTENT)
        marker.truncate()
        os.fsync(marker.fileno())


def is_marker_valid(root: Path) -> bool:
    return _parse_format(json_lines.read_file(root / MARKER_NAME)) == STORE_FORMAT


def check_readable(root: Path) -> None:
    """Segments stay readable if the marker is damaged or missing, as in a directory of copies."""
    try:
        check_marker(root)
    except NewerStoreError:
        raise
    except StoreError:
        if not _has_segments(root):
            raise


def acquire_write_lock(root: Path) -> BinaryIO:
    """Take the store's exclusive write lock, which is held until the returned file is closed."""
    check_marker(root)
    if not (root / MARKER_NAME).is_file():
        if (root / MARKER_NAME).exists(follow_symlinks=False):
            quarantine_path(root / MARKER_NAME)
        with suppress(FileExistsError), (root / MARKER_NAME).open("xb") as new_marker:
            new_marker.write(MARKER_CONTENT)
    marker = (root / MARKER_NAME).open("rb")
    if sys.platform != "win32":  # the recorder does not run on Windows
        import fcntl

        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            marker.close()
            if isinstance(error, BlockingIOError):
                raise StoreError(f"{root} is in use by another recorder") from None
            raise
    return marker


def is_write_locked(root: Path) -> bool:
    """Reads /proc/locks, because trying to take the lock could keep a recorder from starting."""
    with suppress(OSError):
        return f":{(root / MARKER_NAME).stat().st_ino} " in Path("/proc/locks").read_text()
    return False


def create_store(root: Path) -> bool:
    """Create a store, or check the existing one. Returns whether it is new."""
    if (root / MARKER_NAME).exists() or _has_ledger(root):
        check_marker(root)
        if not (root / MARKER_NAME).is_file():
            acquire_write_lock(root).close()  # restores the marker
        return False
    if root.exists() and not root.is_dir():
        raise StoreError(f"{root} is a file, not a directory")
    root.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
    with write_atomically(root / MARKER_NAME) as temporary:
        temporary.write_bytes(MARKER_CONTENT)
    sync_directory(root.resolve().parent)
    return True
