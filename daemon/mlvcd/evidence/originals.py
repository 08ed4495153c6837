"""Verifies exported originals against their manifest, or plain copies of segments, which have none."""

from functools import partial
from pathlib import Path, PurePosixPath

from mlvcd.errors import FormatError
from mlvcd.evidence.report import VerificationReport
from mlvcd.evidence.segment import SegmentReport
from mlvcd.evidence.source import ChainGap, SegmentId, SourceMetadata, hash_file
from mlvcd.store.events.event import Event
from mlvcd.store.layout import CLOCKS_NAME, SEGMENT_FILE_PATTERN, SEGMENT_SUFFIX, normalize_camera_name
from mlvcd.store.ledger.pages import read_corrections
from mlvcd.store.log.attestations import get_subject, is_attested
from mlvcd.store.log.json_lines import Entry
from mlvcd.store.manifest import MANIFEST, README, ExportManifest, read_manifest, read_readme_manifest
from mlvcd.util.range_set import RangeSet

DECODER_PATTERN = "model-*.zip"


def _normalize_path(name: str) -> str:
    return "/".join(map(normalize_camera_name, name.split("/")))


class ExportSource:
    def __init__(
        self, root: Path, report: VerificationReport, is_complete: bool, is_archive: bool = False
    ) -> None:
        """Unless `is_complete`, only some of the segments under `root` are checked."""
        self._root, self._report, self._is_complete = root, report, is_complete
        self.links: dict[SegmentId, str] = {}
        try:
            manifest = read_manifest(root)
        except FormatError as error:
            manifest = None
            if is_complete:
                report.add_finding(root / MANIFEST, "damaged", str(error))
        manifest = manifest or (read_readme_manifest(root) if is_complete else None)
        self.is_recorder_output = manifest is not None
        self._checks_all_files = is_complete and (is_archive or manifest is not None)
        self._manifest = manifest or ExportManifest()
        self._expected = {_normalize_path(name): digest for name, digest in self._manifest.files.items()}

    def _get_name(self, path: Path) -> str:
        return _normalize_path(f"{path.absolute().parent.name}/{path.name}")

    def check_segments(self, segments: list[SegmentReport]) -> None:
        follows_signed = False
        for segment in segments:
            if follows_signed and not (segment.key or segment.has_failed or segment.lacks_only_first_seal):
                segment.add_finding("altered", "unsigned, but an earlier segment of the camera is signed")
            follows_signed |= bool(segment.key)

    def check_root(self, segments: list[SegmentReport], gaps: list[ChainGap]) -> SourceMetadata:
        for gap in gaps:
            detail = f"predecessor of {gap.successor.path.name}"
            is_expected = self._get_name(gap.path) in self._expected
            if gap.is_leading or (is_expected and self._is_complete):  # `_check_files` reports the latter
                continue
            if self.is_recorder_output and not is_expected:
                self._report.add_finding(gap.path, "partial", f"{detail}, but the export omits it", False)
            else:
                self._report.add_finding(gap.path, "missing", detail)
        if self._checks_all_files:
            self._check_files(segments)
        if self._is_complete and not self.is_recorder_output:
            detail = "without a ledger or a manifest, missing first or last segments cannot be detected"
            self._report.add_finding(self._root, "partial", detail, False)
        return self._check_attestations(segments)

    def _check_files(self, segments: list[SegmentReport]) -> None:
        root, report = self._root, self._report
        paths = {
            _normalize_path(path.relative_to(root).as_posix()): path
            for path in sorted(root.rglob("*"))
            if path.is_file(follow_symlinks=False)
        }
        for name in sorted(self._expected.keys() - paths.keys()):
            report.add_finding(root / name, "missing", "the export lists this file")
        # Seals cover every byte of a closed segment, and a failed one needs no second finding.
        skipped = {segment.path for segment in segments if segment.is_closed or segment.has_failed}
        skipped |= {segment.path.with_suffix(".journal") for segment in segments if segment.has_failed}
        for name, path in paths.items():
            relative, expected = PurePosixPath(name), self._expected.get(name)
            is_footage = len(relative.parts) == 2 and bool(SEGMENT_FILE_PATTERN.fullmatch(path.name))
            is_listed = name in self._expected
            if path in skipped and is_listed:
                continue
            if expected and hash_file(path, partial(report.add_finding, path, "damaged")) not in (
                expected,
                None,
            ):
                report.add_finding(path, "altered", "the SHA-256 differs from the manifest")
            elif is_footage and path.suffix == SEGMENT_SUFFIX and self._expected and not is_listed:
                report.add_finding(path, "altered", "the segment was added after the export")
            elif name == README or (is_listed and path.suffix == ".mp4"):
                detail = "generated at export, so no signature covers it; `mlvcd export` shows the originals"
                report.add_finding(path, "unsigned", detail, False)
            elif not (is_footage or name in (MANIFEST, CLOCKS_NAME) or relative.full_match(DECODER_PATTERN)):
                report.add_finding(path, "unsigned", "not part of the recordings", False)

    def _check_attestations(self, segments: list[SegmentReport]) -> SourceMetadata:
        root, report, events = self._root, self._report, list(self._manifest.events.values())
        corrections = read_corrections(root)
        keys = {segment.key for segment in segments if segment.key}
        unsealed_keys = {segment.named_key for segment in segments if segment.named_key} - keys
        remaining = dict(self._manifest.attestations)

        def check_entry(path: Path, entry: Entry) -> bool:
            subject = get_subject(entry)
            if (attestation := remaining.pop(subject, None)) is None:
                return False
            is_valid = is_attested(entry, attestation, keys)
            # With only some of the segments, the key that made it may be unknown.
            if self._is_complete and not (is_valid or is_attested(entry, attestation, unsealed_keys)):
                report.add_finding(path, "altered", f"signature mismatch for the {subject}")
            return is_valid

        signed_corrections = {
            boot: clock
            for boot, clock in corrections.items()
            if check_entry(root / CLOCKS_NAME, {"type": "clock", "boot": boot, "clock": clock})
        }
        signed_files = {}
        for path in filter(Path.is_file, root.glob(DECODER_PATTERN) if remaining else ()):
            digest = hash_file(path, partial(report.add_finding, path, "damaged"))
            if digest and check_entry(path, {"type": "file", "name": path.name, "sha256": digest}):
                signed_files[path.name] = digest
        if not self._is_complete:
            return SourceMetadata([], corrections, signed_corrections, signed_files)
        boots = {str(segment.start.boot) for segment in segments if segment.key}
        counters = RangeSet.of(sorted(int(segment.path.stem) for segment in segments))
        for event in events:
            self._check_event(event, check_entry(root / MANIFEST, event.to_entry()), boots, counters)
        for subject in remaining:
            report.add_finding(root / MANIFEST, "missing", f"the {subject} is attested, but absent")
        return SourceMetadata(events, corrections, signed_corrections, signed_files)

    def _check_event(self, event: Event, is_signed: bool, boots: set[str], counters: RangeSet) -> None:
        path = self._root / MANIFEST
        # Event ids and counters start again on each card, so only the boot ties an event to this footage.
        if not (is_signed and boots & {event.boot, event.end_boot}):
            self._report.add_finding(path, "unsigned", f"no signature ties {event} to these segments", False)
        present, total = event.segments.intersect(counters).count_members(), event.segments.count_members()
        if present < total:
            detail = f"the export has only {present} of the {total} segments of {event}"
            self._report.add_finding(path, "partial", detail, False)
