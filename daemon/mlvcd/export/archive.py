"""Copies signed segments byte for byte, with everything that a recipient needs to verify and play them."""

import hashlib
import json
import os
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

from mlvcd.errors import FormatError, MlvcdError, ModelError, UsageError, describe_error
from mlvcd.export.plan import plan_export
from mlvcd.export.readme import SegmentLine, build_readme
from mlvcd.export.video import ExportOptions, export_mp4
from mlvcd.model.package import get_package_name, pack_model
from mlvcd.playback.decoder_pool import DecoderPool
from mlvcd.playback.timeline import Selection, TimelineSegment
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.store.layout import CLOCKS_NAME, is_store
from mlvcd.store.ledger.pages import read_corrections, read_state
from mlvcd.store.listing import ListedEvent, ListedSegment
from mlvcd.store.log import json_lines
from mlvcd.store.log.attestations import get_subject, is_attested
from mlvcd.store.log.json_lines import Entry
from mlvcd.store.manifest import MANIFEST, README, ExportManifest, read_manifest
from mlvcd.store.segments.entries import parse_start_entry
from mlvcd.util.atomic_file import write_atomically, write_directory_atomically
from mlvcd.util.clock_offset import ClockOffset
from mlvcd.util.range_set import RangeSet

CHUNK_BYTES = 1 << 20
MAX_VIDEO_SECONDS = 900  # per camera; transcoding takes far longer than copying
MAX_SNAPSHOT_ATTEMPTS = 3

type _OpenOutput = Callable[[str, int], AbstractContextManager[IO[bytes]]]  # by relative path and size


class ExportResult(NamedTuple):
    """The field names are keys of `export --json`."""

    segments: list[int]  # the counters that were copied
    videos: list[str]
    notes: list[str]


@contextmanager
def _open_snapshot(path: Path) -> Iterator[tuple[IO[bytes], int, bytes]]:
    """Yield a consistent file, size and journal of a segment that a recorder may extend or delete."""
    journal_path = path.with_suffix(json_lines.JOURNAL_SUFFIX)
    # A recorder deletes the segment before its journal, and extends it before sealing it.
    data = json_lines.read_file(journal_path)
    with path.open("rb") as file:
        for _ in range(MAX_SNAPSHOT_ATTEMPTS):
            size = os.fstat(file.fileno()).st_size
            if len(newer := json_lines.read_file(journal_path)) <= len(data):
                break
            data, size = newer, os.fstat(file.fileno()).st_size
        yield file, size, data


def _has_video(selection: Selection) -> bool:
    """Whether `selection`, which is of one camera, is short enough to get an MP4."""
    seconds = sum(min(s.end, selection.stop) - max(s.start, selection.start) for s in selection.segments)
    return seconds <= MAX_VIDEO_SECONDS


class _OriginalsExporter:
    def __init__(self, selection: Selection, open_output: _OpenOutput, options: ExportOptions) -> None:
        self._selection, self._open_output, self._options = selection, open_output, options
        self._root = Path(selection.segments[0].listed.path).parent.parent
        self._manifest, self._decoders = ExportManifest(), DecoderPool(1, options.model)
        self._copied: list[TimelineSegment] = []
        self._corrected_paths: set[str] = set()  # paths of segments that their own journal does not date
        self._keys: dict[str, None] = {}
        self._decoder_names: set[str] = set()
        self.result = ExportResult([], [], [])

    def _add_file(self, name: str, source: IO[bytes], size: int) -> None:
        digest = hashlib.sha256()
        with self._open_output(name, size) as output:
            while chunk := source.read(min(CHUNK_BYTES, size - source.tell())):
                digest.update(chunk)
                output.write(chunk)
        self._manifest.files[name] = digest.hexdigest()

    def _add_bytes(self, name: str, content: bytes) -> None:
        self._add_file(name, BytesIO(content), len(content))

    def _add_path(self, name: str, path: Path) -> None:
        with path.open("rb") as file:
            self._add_file(name, file, os.fstat(file.fileno()).st_size)

    def copy_segments(self) -> None:
        deleted: list[int] = []
        for segment in self._selection.segments:
            with ExitStack() as stack:
                path = Path(segment.listed.path)
                try:
                    recording = None
                    with suppress(FormatError):  # a file with a damaged header is still copied
                        recording = stack.enter_context(DatedSegmentReader(path))
                    file, size, journal_data = stack.enter_context(_open_snapshot(path))
                except FileNotFoundError:
                    deleted.append(segment.listed.counter)
                else:
                    self._copy_segment(segment.listed, file, size, journal_data)
                    self._copied.append(segment)
                    if recording:
                        self._check_date(segment.listed, recording)
                        self._copy_decoder(recording)
            self._options.on_progress()
        if not self._copied:
            raise MlvcdError("the selected footage was deleted before it could be copied")
        self.result.segments.extend(segment.listed.counter for segment in self._copied)
        if deleted:
            numbers = ", ".join(
                f"{a} to {b}" if a < b else str(a) for a, b in RangeSet.of(deleted).get_ranges()
            )
            self.result.notes.append(f"segments {numbers} were deleted during the export, and are omitted")

    def _copy_segment(self, listed: ListedSegment, file: IO[bytes], size: int, journal_data: bytes) -> None:
        path = Path(listed.path)
        if journal_data:
            self._add_bytes(f"{listed.camera}/{path.stem}{json_lines.JOURNAL_SUFFIX}", journal_data)
        self._add_file(f"{listed.camera}/{path.name}", file, size)
        key = parse_start_entry(journal_data).key or "no key: some of this footage is not signed"
        self._keys[key] = None

    def _check_date(self, listed: ListedSegment, recording: DatedSegmentReader) -> None:
        own_start = recording.journal_start_utc
        if listed.start is not None and (own_start is None or abs(own_start - listed.start) > 0.001):
            self._corrected_paths.add(listed.path)

    def _copy_decoder(self, recording: DatedSegmentReader) -> None:
        name = get_package_name(recording.header.model_id or 0)
        if name in self._decoder_names:
            return
        self._decoder_names.add(name)
        if (self._root / name).is_file():
            self._add_path(name, self._root / name)
            return
        try:
            self._add_bytes(
                name,
                pack_model(self._decoders.get_model(recording.path, recording.header), with_encoder=False),
            )
        except ModelError as error:
            self.result.notes.append(f"the decoder is omitted: {describe_error(error)}")

    def add_videos(self, work_directory: Path) -> None:
        """Add an MP4 of each camera. A failure becomes a note, and does not abort the export."""
        copied = replace(self._selection, segments=self._copied)
        for camera in copied.cameras:
            name, selection = f"{camera}.mp4", copied.select_camera(camera)
            if not _has_video(selection):
                limit = f"more than {MAX_VIDEO_SECONDS // 60} minutes"
                self.result.notes.append(f"there is no {name} of {limit}; make one with `mlvcd export`")
                continue
            # A failed transcode cancels its own workers through this event, and must not cancel the export.
            options = replace(self._options, cancelled=threading.Event())
            with TemporaryDirectory(prefix=".mlvcd-", suffix=".part", dir=work_directory) as directory:
                try:
                    plan = plan_export(selection)
                    export_mp4(Path(directory, name), plan, options)
                except MlvcdError as error:
                    if self._options.cancelled.is_set():
                        raise
                    self.result.notes.append(f"there is no {name}: {describe_error(error)}")
                    continue
                self._add_path(name, Path(directory, name))
            self.result.videos.append(name)
            self.result.notes.extend(f"in {name}, {note}" for note in (*plan.gaps, *plan.errors))

    def _read_source_manifest(self) -> ExportManifest:
        """Read the events and attestations of the source, which is a store or another export."""
        if is_store(self._root):
            state = read_state(self._root)
            return ExportManifest({}, state.events, state.attestations)
        with suppress(FormatError):
            return read_manifest(self._root) or ExportManifest()
        return ExportManifest()

    def _copy_attestation(self, source: ExportManifest, entry: Entry) -> bool:
        """Skip invalid attestations: `entry` may have been edited offline, or signed by another device."""
        subject = get_subject(entry)
        if subject in source.attestations and is_attested(entry, source.attestations[subject], self._keys):
            self._manifest.attestations[subject] = source.attestations[subject]
        return subject in self._manifest.attestations

    def add_metadata(self) -> None:
        """Add only what concerns the copied segments: the rest of the ledger would disclose other trips."""
        source, manifest = self._read_source_manifest(), self._manifest
        segments = [segment.listed for segment in self._copied]
        counters = RangeSet.of(listed.counter for listed in segments)
        manifest.events = {
            n: event for n, event in source.events.items() if event.segments.intersect(counters)
        }
        boots = {listed.summary.boot for listed in segments} | {e.boot for e in manifest.events.values()}
        clocks: dict[str | None, ClockOffset] = {
            s.summary.boot: s.clock for s in segments if s.path in self._corrected_paths
        }
        clocks.update((boot, clock) for boot, clock in read_corrections(self._root).items() if boot in boots)
        attest = partial(self._copy_attestation, source)
        attested_boots = {
            boot for boot in clocks if attest({"type": "clock", "boot": boot, "clock": clocks[boot]})
        }
        for event in manifest.events.values():
            attest(event.to_entry())
        for name in sorted(self._decoder_names & manifest.files.keys()):
            attest({"type": "file", "name": name, "sha256": manifest.files[name]})
        if clocks:
            self._add_bytes(CLOCKS_NAME, json.dumps(clocks).encode())
        lines = [
            SegmentLine(
                f"{listed.camera}/{Path(listed.path).name}",
                listed.start,
                listed.summary.seconds,
                listed.path in self._corrected_paths and listed.summary.boot not in attested_boots,
            )
            for listed in segments
        ]
        events = [
            ListedEvent(event, event.get_utc(clocks.get(event.boot))) for event in manifest.events.values()
        ]
        self._add_bytes(README, build_readme(self._keys, lines, events, self.result.videos))
        self._add_bytes(MANIFEST, manifest.serialize())


def _open_member(archive: zipfile.ZipFile, name: str, size: int) -> IO[bytes]:
    # Zip timestamps start in 1980, and an unset clock reads 1970.
    member = zipfile.ZipInfo(name, max(time.localtime()[:6], (1980, 1, 1, 0, 0, 0)))
    member.file_size, member.external_attr = size, 0o100644 << 16
    return archive.open(member, "w")


@contextmanager
def _open_file(directory: Path, name: str, size: int) -> Iterator[IO[bytes]]:
    (directory / name).parent.mkdir(exist_ok=True)
    with write_atomically(directory / name) as partial_path, partial_path.open("wb") as file:
        yield file


def is_zip_name(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def count_progress_steps(path: Path, selection: Selection) -> int:
    """Estimate the progress callbacks of `export_original`: one per segment, and one per video frame."""
    count = len(selection.segments)
    cameras = map(selection.select_camera, selection.cameras if is_zip_name(path) else ())
    for part in filter(_has_video, cameras):
        for segment in part.segments:
            seconds = min(segment.end, part.stop) - max(segment.start, part.start)
            count += round(segment.listed.summary.frame_count * seconds / segment.listed.summary.seconds)
    return count


def export_original(path: Path, selection: Selection, options: ExportOptions) -> ExportResult:
    """Export into a new directory, or into a zip file, which also gets an MP4 of each camera."""
    if is_zip_name(path):
        with write_atomically(path) as partial_path, zipfile.ZipFile(partial_path, "w") as archive:
            exporter = _OriginalsExporter(selection, partial(_open_member, archive), options)
            exporter.copy_segments()
            exporter.add_videos(partial_path.parent)
            exporter.add_metadata()
        return exporter.result
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UsageError(f"{path} exists; --original needs a new or empty directory, or a .zip name")
    with write_directory_atomically(path) as directory:
        exporter = _OriginalsExporter(selection, partial(_open_file, directory), options)
        exporter.copy_segments()
        exporter.add_metadata()
    return exporter.result
