"""Verifies a store, exported originals, a directory of segments or one file.

Invariant: everything that a reader shows is covered by a signature verified here, or has a finding.
"""

import tempfile
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

from mlvcd.errors import FormatError
from mlvcd.evidence.originals import ExportSource
from mlvcd.evidence.report import VerificationReport
from mlvcd.evidence.segment import Finding, SegmentReport, check_segment
from mlvcd.evidence.source import ChainGap, SourceMetadata, VerificationSource, get_segment_id, hash_file
from mlvcd.evidence.store import StoreSource
from mlvcd.evidence.unzip import find_export_root, is_archive, unpack_archive
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.store.layout import (
    SEGMENT_FILE_PATTERN,
    check_readable,
    get_segment_name,
    is_store,
    list_cameras,
    list_segment_counters,
    normalize_camera_name,
)
from mlvcd.store.listing import resolve_corrections
from mlvcd.store.manifest import read_readme_manifest
from mlvcd.store.segments.summary import SegmentSummary
from mlvcd.units.formatting import format_model_id, format_utc
from mlvcd.util.clock_offset import ClockOffset

THREAD_COUNT, BATCH_SIZE = 4, 256  # hashing and reading release the GIL
DATE_TOLERANCE_SECONDS = 0.001  # dates are shown to the millisecond

type _Date = tuple[float | None, str]  # UTC, and the clock's source


def _list_segments(directory: Path) -> list[Path]:
    return [directory / get_segment_name(counter) for counter in list_segment_counters(directory)]


def _get_date(clock: ClockOffset, uptime: float, correction: ClockOffset | None) -> _Date:
    corrected = clock.apply_correction(correction, uptime)
    return corrected.to_utc(uptime), corrected.source


def _describe_date(date: _Date) -> str:
    return "no date" if date[0] is None else f"{format_utc(date[0])} ({date[1]!s:.20})"


class _SourceChecker:
    """Verifies the segments of one `VerificationSource`."""

    def __init__(
        self, source: VerificationSource, report: VerificationReport, on_progress: Callable[[], object]
    ) -> None:
        self._source, self._report, self._on_progress = source, report, on_progress
        self._segments: list[SegmentReport] = []
        self._gaps: list[ChainGap] = []

    def _check_file(self, path: Path) -> SegmentReport | None:
        source = self._source
        try:
            is_pinned = bool(source.links) and get_segment_id(path) in source.links
            return check_segment(path, is_pinned, source.is_recorder_output)
        except FileNotFoundError:  # the recorder has just deleted it
            return None
        except PermissionError:
            raise
        except OSError as error:
            finding = Finding(str(path), "damaged", f"read failed: {error.strerror}")
            return SegmentReport(path, "", findings=[finding])

    def check_directory(self, paths: list[Path], is_camera: bool) -> None:
        """Check the ordered `paths`. If `is_camera`, readers use the directory name as the camera name."""
        segments: list[SegmentReport] = []
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            for batch in batched(paths, BATCH_SIZE, strict=False):
                for segment in filter(None, pool.map(self._check_file, batch)):
                    segments.append(segment)
                    self._on_progress()
        self._segments += segments
        numbered = [segment for segment in segments if SEGMENT_FILE_PATTERN.fullmatch(segment.path.name)]
        for segment in numbered:
            self._check_name(segment, is_camera)
        self._source.check_segments(numbered)
        for previous, segment in zip([None, *numbered], numbered, strict=False):
            self._check_chain(previous, segment)

    def _check_name(self, segment: SegmentReport, is_camera: bool) -> None:
        camera, counter = get_segment_id(segment.path)
        signed_camera, signed_counter = segment.start.camera, segment.start.segment
        is_moved = signed_counter != counter or (is_camera and normalize_camera_name(signed_camera) != camera)
        if segment.key and is_moved and not segment.has_failed:
            segment.add_finding("altered", f"recorded as segment {signed_counter} of {signed_camera}")

    def _check_chain(self, previous: SegmentReport | None, segment: SegmentReport) -> None:
        if not segment.key or segment.has_failed:
            return
        link = segment.start.get_predecessor()
        counter, present = link.counter if link else 0, int(previous.path.stem) if previous else 0
        if counter > present:
            self._gaps.append(
                ChainGap(segment.path.with_name(get_segment_name(counter)), segment, not previous)
            )
        elif previous and not previous.has_failed:
            if link and counter == present and link.sha256 != previous.link:
                previous.add_finding("altered", f"differs from the predecessor of {segment.path.name}")
            elif counter < present and previous.key:
                segment.add_finding("partial", f"not the successor of {previous.path.name}", False)

    def finish_report(self, trusted: Collection[str]) -> None:
        report, segments = self._report, self._segments
        allows_unsealed = self._source.is_recorder_output or any(segment.key for segment in segments)
        for segment in segments:
            is_exempt = allows_unsealed and segment.lacks_only_first_seal
            if trusted and not (segment.key or segment.has_failed or is_exempt):
                segment.add_finding("key", "the segment is not signed")
            if segment.key:
                report.keys.setdefault(segment.key, str(segment.path))
            report.segments += 1
            report.signed += bool(segment.key)
            report.signed_frames += segment.signed_frames
            report.findings += [each for each in segment.findings if each.failed] or segment.findings
        metadata = self._source.check_root(segments, self._gaps)
        self._check_dates(metadata)
        self._check_decoders(metadata)

    def _check_dates(self, metadata: SourceMetadata) -> None:
        """Compute each date as readers do, and from signed entries only, and report any difference."""
        segments = sorted(self._segments, key=lambda segment: (len(segment.path.name), segment.path.name))
        shown = resolve_corrections((s.summary for s in segments if s.summary), metadata.corrections)
        signed_summaries = (s.signed_summary for s in segments if s.signed_summary)
        signed = resolve_corrections(signed_summaries, metadata.signed_corrections)

        def get_segment_date(
            summary: SegmentSummary, corrections: dict[str | None, ClockOffset | None]
        ) -> _Date:
            return _get_date(summary.clock, summary.uptime, corrections.get(summary.boot))

        for segment in segments:
            if segment.summary and segment.signed_summary and not segment.has_failed:
                dates = (
                    get_segment_date(segment.summary, shown),
                    get_segment_date(segment.signed_summary, signed),
                )
                self._compare_dates(segment.path, "the date", *dates)
        for event in metadata.events if segments else ():
            a, b = (_get_date(event.clock, event.uptime, each.get(event.boot)) for each in (shown, signed))
            self._compare_dates(segments[0].path.parent.parent, f"the date of {event}", a, b)

    def _compare_dates(self, path: Path, subject: str, shown: _Date, signed: _Date) -> None:
        is_moved = abs((shown[0] or 0) - (signed[0] or 0)) > DATE_TOLERANCE_SECONDS
        if is_moved or (shown[0] and shown[1] != signed[1]):
            dates = f"{_describe_date(shown)}, is unproved; signed entries give {_describe_date(signed)}"
            self._report.add_finding(path, "unsigned", f"{subject}, {dates}", False)

    def _check_decoders(self, metadata: SourceMetadata) -> None:
        """The decoder determines the pictures. Readers search a segment's directory and its parent for it."""
        used = {(s.path.parent, s.model_id) for s in self._segments if s.key and s.model_id is not None}
        paths = {
            parent / f"model-{format_model_id(model_id)}.zip"
            for directory, model_id in used
            for parent in (directory.resolve(), directory.resolve().parent)
        }
        failed = {
            Path(each.path).resolve()
            for each in self._report.failures
            if each.path.endswith(".zip") and "\0" not in each.path
        }
        for path in sorted(filter(Path.is_file, paths - failed)):
            expected = metadata.signed_files.get(path.name)
            if expected is None:
                self._report.add_finding(path, "unsigned", "no signature covers this decoder", False)
            elif hash_file(path, partial(self._report.add_finding, path, "damaged")) not in (expected, None):
                self._report.add_finding(path, "altered", "the decoder differs from its signed hash")


class _Verifier:
    def __init__(self, trusted: Collection[str], on_progress: Callable[[], object]) -> None:
        self.report, self._trusted, self._on_progress = VerificationReport(), trusted, on_progress

    def _check_source(
        self, source: VerificationSource, directories: Iterable[list[Path]], is_camera: bool
    ) -> None:
        checker = _SourceChecker(source, self.report, self._on_progress)
        for paths in directories:
            checker.check_directory(paths, is_camera)
        checker.finish_report(self._trusted)

    def check_subset(self, paths: list[Path]) -> None:
        """Check some segments of one directory. Their dates come from the enclosing store or export."""
        directory = paths[0].resolve().parent
        root, is_numbered = directory.parent, SEGMENT_FILE_PATTERN.fullmatch(paths[0].name)
        if directory.name != paths[0].absolute().parent.name:  # a link, or a path that ends in ".."
            paths = [path.resolve() for path in paths]
        if is_numbered and is_store(root):
            store = StoreSource(root, self.report, is_complete=False)
            if store.has_camera(directory.name):
                store.check_ledger(int(paths[0].stem) if len(paths) == 1 else None)
                return self._check_source(store, [paths], is_camera=True)
        return self._check_source(
            ExportSource(root, self.report, is_complete=False), [paths], is_camera=False
        )

    def check_root(self, root: Path, label: Path, is_unpacked: bool = False) -> None:
        if is_store(root):
            check_readable(root)
            store = StoreSource(root, self.report, is_complete=True)
            store.check_ledger()
            # Listed after the ledger was read, so that every segment in it has been created.
            current = (_list_segments(root / name) for name in list_cameras(root))
            return self._check_source(store, current, is_camera=True)
        directories = [_list_segments(root / name) for name in list_cameras(root)]
        is_export = any(directories) or read_readme_manifest(root) is not None
        if loose := _list_segments(root):
            self.check_subset(loose)
        if is_export or (loose and is_unpacked):
            self._check_source(
                ExportSource(root, self.report, True, is_unpacked), directories, is_camera=True
            )
        elif not (loose or self.report.failures):
            raise FormatError(f"{label} is not a store, and holds no segments")
        return None

    def check_archive(self, path: Path) -> None:
        report = self.report
        with tempfile.TemporaryDirectory(prefix="mlvcd-") as temporary:
            # One level down, since the checks of loose segments also read the directory above them.
            unpacked = Path(temporary, "unpacked").resolve()
            unpacked.mkdir()
            report.findings += unpack_archive(path, unpacked)
            self.check_root(find_export_root(unpacked), path, is_unpacked=True)

        def translate_path(name: str) -> str:
            member = Path(name)
            return str(path / member.relative_to(unpacked)) if member.is_relative_to(unpacked) else name

        report.findings = [each._replace(path=translate_path(each.path)) for each in report.findings]
        report.keys = {key: translate_path(name) for key, name in report.keys.items()}

    def check_keys(self) -> None:
        report, trusted = self.report, self._trusted
        reason = "which was not given" if trusted else "one of several; give each that you trust as --key"
        for key, path in report.keys.items():
            if key not in trusted and (trusted or len(report.keys) > 1):
                report.add_finding(Path(path), "key", f"signed with the key {key}, {reason}")


def verify_path(
    path: Path, trusted_keys: Collection[str] = (), on_progress: Callable[[], object] = lambda: None
) -> VerificationReport:
    """Verify `path`. If `trusted` has no public keys, accept the key that the files name."""
    verifier = _Verifier(trusted_keys, on_progress)
    if path.is_dir():
        verifier.check_root(path, path)
    elif is_archive(path):
        verifier.check_archive(path)
    else:
        if not (
            SEGMENT_FILE_PATTERN.fullmatch(path.name)
            and path.is_file()
            and is_store(path.resolve().parent.parent)
        ):
            DatedSegmentReader(path).close()  # raises FormatError if the file is not a recording
        verifier.check_subset([path])
    verifier.check_keys()
    return verifier.report
