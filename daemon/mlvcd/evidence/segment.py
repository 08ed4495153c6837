"""Verifies one segment against the seals in its journal."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from mlvcd.codec.container import HEADER_BYTES, RECORD_BYTES, Record, is_rkvc_header, parse_header
from mlvcd.codec.demuxer import Damage
from mlvcd.errors import FormatError
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.store.log import json_lines
from mlvcd.store.log.json_lines import Entry
from mlvcd.store.log.seals import check_seals, get_max_unsigned_frames
from mlvcd.store.log.torn_writes import has_single_bit_error
from mlvcd.store.segments.entries import AnchorEntry, EndEntry, GpsEntry, SegmentSealEntry, StartEntry
from mlvcd.store.segments.summary import SegmentSummary, compute_link_hash
from mlvcd.store.segments.timestamps import compute_frame_time, read_anchors

CHUNK_BYTES = 1 << 20
MAX_ATTEMPTS = 3  # to check a segment that is growing

type FindingKind = Literal["torn", "unsigned", "partial", "damaged", "altered", "missing", "key"]


class Finding(NamedTuple):
    """The field names are keys of `verify --json`."""

    path: str
    kind: FindingKind
    detail: str
    failed: bool = True


@dataclass(slots=True)
class SegmentReport:
    path: Path
    link: str
    size: int = 0
    has_journal: bool = False
    key: str | None = None  # the public key of the valid seals
    named_key: str | None = None  # the key that the journal names, even if nothing is signed yet
    start: StartEntry = field(default_factory=StartEntry)  # the journal's first entry, if it is signed
    is_closed: bool = False  # the seals cover the whole segment
    signed_frames: int = 0
    unsigned_frames: int = 0  # coded frames that no seal covers
    is_short: bool = False  # a power cut can explain the number of unsigned frames
    model_id: int | None = None
    summary: SegmentSummary | None = None  # from the whole journal, as readers compute it
    signed_summary: SegmentSummary | None = None  # from the signed entries only
    findings: list[Finding] = field(default_factory=list)

    @property
    def lacks_only_first_seal(self) -> bool:
        """The recorder seals a segment's first frame before it writes the second."""
        return self.unsigned_frames <= 1

    @property
    def has_failed(self) -> bool:
        return any(finding.failed for finding in self.findings)

    def add_finding(self, kind: FindingKind, detail: str, failed: bool = True) -> None:
        self.findings.append(Finding(str(self.path), kind, detail, failed))


def _compute_digests(file: BinaryIO, seals: list[Entry]) -> list[bytes]:
    digest, digests = hashlib.sha256(), []
    file.seek(0)
    for seal in map(SegmentSealEntry.parse, seals):
        size = seal.bytes if seal else 0
        while chunk := file.read(max(0, min(CHUNK_BYTES, size - file.tell()))):
            digest.update(chunk)
        digests.append(digest.digest())
    return digests


def check_segment(path: Path, is_pinned: bool = False, may_be_open: bool = False) -> SegmentReport:
    """`is_pinned`: the ledger has the segment's hash, which the caller compares.

    `may_be_open`: the segment was written by a recorder, so it may be unclosed even without a journal.
    """
    journal_path = path.with_suffix(json_lines.JOURNAL_SUFFIX)
    data = json_lines.read_file(journal_path)
    for _ in range(MAX_ATTEMPTS):
        size = path.stat().st_size  # immediately after the journal, since a recorder may be appending
        segment = _check_snapshot(path, data, size, is_pinned, may_be_open)
        if (segment.key and not segment.has_failed) or data == (data := json_lines.read_file(journal_path)):
            break
    return segment


def _check_snapshot(path: Path, data: bytes, size: int, is_pinned: bool, may_be_open: bool) -> SegmentReport:
    segment = SegmentReport(path, compute_link_hash(path, data), size, bool(data))
    with path.open("rb") as file:
        header = json_lines.find_header_copy(data) or file.read(HEADER_BYTES)
        log = check_seals(data, header, partial(_compute_digests, file))
    segment.named_key, offset = log.key, HEADER_BYTES
    if log.entries:
        segment.key, segment.start = log.key, StartEntry.parse(log.entries[0]) or StartEntry()
        if seal := SegmentSealEntry.parse(log.entries[-1]):
            offset, segment.signed_frames = seal.bytes, seal.frames
    frame_count = segment.signed_frames
    if log.damaged_line:
        segment.add_finding("damaged", f"line {log.damaged_line} of the journal is damaged")
    elif log.broken_seal:
        _explain_broken_seal(segment, log.broken_seal, offset, size)
    elif any(entry.get("type") == "end" for entry in log.entries):
        segment.is_closed = True
        if size > offset or len(data) > log.length:
            target = "segment" if size > offset else "journal"
            segment.add_finding("altered", f"data was appended to the closed {target}")
    elif log.entries or log.key:
        frame_count = _check_tail(segment, offset, data[log.length :], header, is_pinned)
    else:
        frame_count = _check_unsigned(segment, data, header, may_be_open)
    with suppress(FormatError):
        parsed = parse_header(header)
        segment.model_id, period = parsed.model_id, float(1 / parsed.video.fps)

        def build_summary(entries: bytes) -> SegmentSummary:
            boot, anchors = read_anchors(entries, header)
            return SegmentSummary(
                size, frame_count, frame_count * period, boot, *compute_frame_time(anchors, 0, period)
            )

        segment.summary = build_summary(data)
        if log.entries:
            is_all_signed = log.length == len(data)
            segment.signed_summary = segment.summary if is_all_signed else build_summary(data[: log.length])
    if segment.key and not (segment.signed_summary or segment.has_failed):
        segment.add_finding("altered", "the signed segment header is invalid")
    return segment


class _ScanResult(NamedTuple):
    frame_count: int
    coded_frames: int
    next_number: int  # the frame number after the last record
    damage: list[Damage]
    is_short: bool  # a power cut can explain this many unsigned frames
    has_bit_flip: bool  # the first damage is a single bit


def _scan_records(path: Path, size: int, offset: int = HEADER_BYTES, number: int = 0) -> _ScanResult:
    frames = coded = 0
    damage: list[Damage] = []
    try:
        with DatedSegmentReader(path) as recording:
            recording.bytes = min(size, recording.bytes)
            for item in recording.scan(offset, number):
                if isinstance(item, Record):
                    frames, coded, number = frames + 1, coded + (not item.is_dropped), item.number + 1
                else:
                    damage.append(item)
            header = recording.packed_header
            has_bit_flip = any(
                has_single_bit_error(recording.read, item.offset, size, header) for item in damage[:1]
            )
            is_short = coded <= get_max_unsigned_frames(recording.header.video.fps)
            return _ScanResult(frames, coded, number, damage, is_short, has_bit_flip)
    except FormatError as error:
        return _ScanResult(
            0, 0, 0, [Damage(0, size, 0, 0, str(error).removeprefix(f"{path}: "))], True, False
        )


def _explain_broken_seal(segment: SegmentReport, entry: Entry, offset: int, size: int) -> None:
    seal, frames = SegmentSealEntry.parse(entry), segment.signed_frames
    if seal and size < seal.bytes:
        segment.add_finding("damaged", f"truncated to {size} bytes; at least {seal.bytes} were signed")
    elif damage := _scan_records(segment.path, size, offset, frames).damage:
        segment.add_finding("damaged", str(damage[0]))
    else:
        segment.add_finding("altered", f"signature mismatch in the segment or journal from frame {frames}")


def _is_possible_in_tail(entry: Entry, segment: SegmentReport, frame_count: int) -> bool:
    """Whether a recorder could have written `entry` after the last valid seal."""
    if StartEntry.parse(entry):
        return not segment.key
    if end := EndEntry.parse(entry):  # like a seal, written after all frames are synced
        return end.frames == frame_count
    if seal := SegmentSealEntry.parse(entry):
        return (seal.frames, seal.bytes) == (frame_count, segment.size)
    timed = AnchorEntry.parse(entry) or GpsEntry.parse(entry)
    return timed is not None and timed.frame >= segment.signed_frames


def _check_tail(
    segment: SegmentReport, offset: int, journal_tail: bytes, header: bytes, is_pinned: bool
) -> int:
    """Check the data after the last seal of an unclosed segment. Return the segment's frame count."""
    tail = _scan_records(segment.path, segment.size, offset, segment.signed_frames)
    segment.is_short, segment.unsigned_frames = tail.is_short, tail.coded_frames
    # Each type is searched for as readers do, since one line can hold entries of several.
    kinds = "start", "clock", "gps", "seal"
    by_type = {kind: list(json_lines.iterate_entries(journal_tail, header, kind)) for kind in kinds}
    last = [json_lines.find_last_entry(journal_tail, header, kind) for kind in ("end", "seal")]
    entries = [*chain.from_iterable(by_type.values()), *filter(None, last)]
    if not tail.is_short or not (segment.key or segment.lacks_only_first_seal):
        segment.add_finding("altered", f"{tail.frame_count} unsigned frames are too many for a power cut")
    elif tail.has_bit_flip and not is_pinned:
        segment.add_finding("damaged", f"a flipped bit in frame {tail.damage[0].frame}")
    elif any(item.frames * RECORD_BYTES > item.length for item in tail.damage):
        segment.add_finding("altered", "records were removed after the last seal")
    elif not all(_is_possible_in_tail(entry, segment, tail.next_number) for entry in entries):
        segment.add_finding("altered", "the journal has an implausible entry after the last seal")
    else:
        unsigned_frames = tail.next_number - segment.signed_frames
        detail = f"{segment.signed_frames} frames are signed, {unsigned_frames} more are playable but are not"
        if by_type["clock"] or by_type["gps"]:
            detail += f", nor are {len(by_type['clock'])} times and {len(by_type['gps'])} positions"
        if tail.damage:
            detail += f", and {sum(item.length for item in tail.damage)} bytes are torn"
        segment.add_finding("torn", f"not closed (power cut, crash or still recording): {detail}", False)
    return tail.next_number


def _check_unsigned(segment: SegmentReport, data: bytes, header: bytes, may_be_open: bool) -> int:
    """Check a segment whose journal is unreadable, or predates signing. Return its frame count."""
    size = segment.size
    scan = _scan_records(segment.path, size)
    segment.unsigned_frames, segment.is_short = scan.coded_frames, scan.is_short
    is_unclosed = may_be_open and not json_lines.find_last_entry(data, header, "end")
    is_in_tail = scan.is_short or [item.offset + item.length for item in scan.damage] == [size]
    if scan.damage and is_unclosed and is_in_tail and not scan.has_bit_flip:
        segment.add_finding("torn", f"not closed (power cut or crash): {scan.damage[0]}", False)
    elif is_rkvc_header(header) and not scan.damage:
        segment.add_finding("unsigned", "another encoder wrote no checksums; only framing was checked", False)
    elif scan.damage:
        segment.add_finding("damaged", str(scan.damage[0]))
    else:
        cause = "the journal has no seals" if data else "there is no journal"
        segment.add_finding("unsigned", f"{cause}, so only checksums were verified", False)
    return scan.next_number
