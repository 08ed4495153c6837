"""The interface that the checks of a store and of exported originals share."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from mlvcd.evidence.segment import SegmentReport
from mlvcd.store.events.event import Event
from mlvcd.store.layout import normalize_camera_name
from mlvcd.util.clock_offset import ClockOffset

type SegmentId = tuple[str, int]  # the camera's normalized name, and the counter


class ChainGap(NamedTuple):
    """The segment that `successor` names as its predecessor is absent."""

    path: Path
    successor: SegmentReport
    is_leading: bool  # no earlier segment of that camera is present


class SourceMetadata(NamedTuple):
    """The metadata that readers take from a store or an export, and the signed part of it."""

    events: list[Event]
    corrections: dict[str, ClockOffset]  # by boot
    signed_corrections: dict[str, ClockOffset]
    signed_files: dict[str, str]  # the SHA-256 of decoders, by name


class VerificationSource(Protocol):
    """A store or an export: the parent of the camera directories."""

    links: dict[SegmentId, str]  # signed hashes that pin segments
    is_recorder_output: bool  # if so, a power cut can explain a short unsigned segment

    def check_segments(self, segments: list[SegmentReport]) -> None:
        """Add findings to the ordered `segments` of one directory."""

    def check_root(self, segments: list[SegmentReport], gaps: list[ChainGap]) -> SourceMetadata:
        """Run the checks that span directories, and add their findings to the report."""


def get_segment_id(path: Path) -> SegmentId:
    return normalize_camera_name(path.absolute().parent.name), int(path.stem)


def hash_file(path: Path, report_damage: Callable[[str], None]) -> str | None:
    """Return the file's SHA-256. After a read error, call `report_damage` and return None."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except PermissionError:
        raise
    except OSError as error:
        report_damage(f"read failed: {error.strerror}")
        return None
