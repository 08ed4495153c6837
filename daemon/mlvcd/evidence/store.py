"""Verifies a store's ledger, and its segments against that ledger."""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from mlvcd.evidence.report import VerificationReport
from mlvcd.evidence.segment import SegmentReport
from mlvcd.evidence.source import ChainGap, SegmentId, SourceMetadata, get_segment_id, hash_file
from mlvcd.store.layout import LEDGER_NAME, get_segment_name, normalize_camera_name
from mlvcd.store.ledger.entries import EndedEntry
from mlvcd.store.ledger.pages import (
    get_page_path,
    get_page_salt,
    list_page_numbers,
    read_corrections,
    read_ledger,
    read_page,
    read_state,
)
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.log import json_lines
from mlvcd.store.log.seals import check_seals
from mlvcd.store.segments.summary import SegmentSummary, summarize_segment
from mlvcd.util.range_set import RangeSet

SUMMARY_TOLERANCE_SECONDS = 1e-4  # far above the rounding of a journal's times


def _is_same_summary(a: SegmentSummary, b: SegmentSummary) -> bool:
    times = zip((a.seconds, a.uptime, a.clock.seconds), (b.seconds, b.uptime, b.clock.seconds), strict=True)
    # The ledger writes a missing boot as text.
    return (a.frame_count, str(a.boot), a.clock[1:]) == (b.frame_count, str(b.boot), b.clock[1:]) and all(
        abs(x - y) < SUMMARY_TOLERANCE_SECONDS for x, y in times
    )


def _describe_counters(first: int, last: int) -> str:
    return f"segment {get_segment_name(first)} is" if first == last else f"segments {first} to {last} are"


class StoreSource:
    is_recorder_output = True

    def __init__(self, root: Path, report: VerificationReport, is_complete: bool) -> None:
        """Unless `is_complete`, only some of the store's segments are checked."""
        self._root, self._report, self._is_complete = root, report, is_complete
        self._state, self._latest = read_ledger(root)
        self._signed_state = LedgerState()
        self._unsigned_index: dict[SegmentId, list[SegmentSummary]] = {}
        self.links: dict[SegmentId, str] = {}

    def has_camera(self, name: str) -> bool:
        return not self._latest or normalize_camera_name(name) in self._state.last_closed

    def check_ledger(self, counter: int | None = None) -> None:
        """Check all pages, or only those that concern the segment `counter`."""
        state, latest, numbers = self._state, self._latest, list_page_numbers(self._root)
        if counter is None:
            for number in state.pages.keys() - numbers:
                self._report.add_finding(get_page_path(self._root, number), "missing", "the page is absent")
        for number in numbers:
            page = state.pages.get(number)
            is_relevant = counter is None or (page and page.first <= counter <= page.last)
            if is_relevant or (latest and number == latest.number):
                self._check_page(number)
        if self._is_complete:
            for key in state.previous_keys:
                self._report.keys.setdefault(key, str(self._root / LEDGER_NAME))
            self._check_files()

    def _check_page(self, number: int) -> None:
        path, salt, latest = get_page_path(self._root, number), get_page_salt(number), self._latest
        is_latest = latest is not None and number == latest.number
        data = latest.data if latest and is_latest else read_page(self._root, number)
        page, pinned = check_seals(data, salt), self._state.pages.get(number)
        if page.damaged_line:
            self._report.add_finding(path, "damaged", f"line {page.damaged_line} is damaged")
        elif page.broken_seal or (pinned and pinned.sha256 != hashlib.sha256(data).hexdigest()):
            self._report.add_finding(path, "altered", "signature or hash mismatch in the ledger page")
        if page.key and page.entries:
            self._report.keys.setdefault(page.key, str(path))
        for entry in page.entries:
            with suppress(*json_lines.MALFORMED_ERRORS):
                if entry["type"] == "ended":
                    self.links[entry["camera"], entry["segment"]] = entry["link"]
                if is_latest:
                    self._signed_state.apply_entry(entry)
        # The listing uses `ended` entries as its index, without checking their seals.
        for ended in EndedEntry.iterate_valid(data[page.length :], salt):
            segment_id = normalize_camera_name(ended.camera), ended.segment
            self._unsigned_index.setdefault(segment_id, []).append(SegmentSummary.from_entry(ended))

    def _check_files(self) -> None:
        for name, digest in self._state.files.items():
            path = self._root / Path(name).name
            if not path.is_file():
                self._report.add_finding(path, "missing", "the ledger lists this file")
            elif hash_file(path, partial(self._report.add_finding, path, "damaged")) not in (digest, None):
                self._report.add_finding(path, "altered", "the SHA-256 differs from the ledger")

    def check_segments(self, segments: list[SegmentReport]) -> None:
        for segment in segments:
            if not segment.has_failed:
                self._check_segment(segment, is_last=segment is segments[-1])

    def _check_segment(self, segment: SegmentReport, is_last: bool) -> None:
        segment_id = get_segment_id(segment.path)
        pinned = self.links.get(segment_id)
        indexed = [
            entry for entry in self._unsigned_index.get(segment_id, ()) if entry.byte_count == segment.size
        ]
        if pinned not in (None, segment.link) or not (segment.key or self._may_be_unsigned(segment, is_last)):
            if segment.has_journal or not (pinned or segment_id[1] in self._state.retained):
                segment.add_finding("altered", "the segment does not match the ledger")
            else:
                segment.add_finding("altered", "without its journal, the segment does not match the ledger")
        elif indexed and not all(map(partial(_is_same_summary, summarize_segment(segment.path)), indexed)):
            segment.add_finding("altered", "an unsigned ledger entry has a different date or length")
        elif not (segment.has_journal or segment.is_short):
            segment.add_finding("missing", "the journal is absent")

    def _predates_ledger(self, segment: SegmentReport) -> bool:
        (camera, counter), state = get_segment_id(segment.path), self._state
        return not self._latest or (
            counter < state.first_counter and counter in state.retained and camera in state.last_closed
        )

    def _may_be_unsigned(self, segment: SegmentReport, is_last: bool) -> bool:
        """Whether the segment predates the ledger, or the power failed before its first seal."""
        (camera, counter), state = get_segment_id(segment.path), self._state
        if self._predates_ledger(segment):
            return True
        if (camera, counter) in self.links:
            return segment.lacks_only_first_seal
        is_newest = is_last and counter > state.last_closed.get(camera, 0)
        return not segment.unsigned_frames or (is_newest and segment.lacks_only_first_seal)

    def check_root(self, segments: list[SegmentReport], gaps: list[ChainGap]) -> SourceMetadata:
        # A running recorder may have created and deleted segments since the ledger was first read.
        current = read_state(self._root)
        for gap in gaps if self._latest else ():
            counter = int(gap.path.stem)
            if counter > current.last_counter or (
                counter in current.retained and not (self._is_complete or gap.is_leading)
            ):
                self._report.add_finding(gap.path, "missing", f"predecessor of {gap.successor.path.name}")
        if self._is_complete:
            self._check_ledger_exists(segments)
            self._check_events()
            if self._latest:
                self._check_presence(segments, current)
                self._check_ledger_end(segments, current)
        state, signed = self._state, self._signed_state
        events = list(state.events.values()) if self._is_complete else []
        corrections = read_corrections(self._root, state), read_corrections(self._root, signed)
        return SourceMetadata(events, *corrections, signed.files)

    def _check_ledger_exists(self, segments: list[SegmentReport]) -> None:
        ledger = self._root / LEDGER_NAME
        earlier = [segment for segment in segments if self._predates_ledger(segment)]
        playable = [segment for segment in earlier if segment.unsigned_frames]
        if any(segment.key for segment in earlier):
            detail = f"the ledger of the signed segments before {self._state.first_counter} is absent"
            if not self._latest:
                detail = "the store has signed segments, but no signed ledger"
            self._report.add_finding(ledger, "missing", detail)
        elif len(playable) > 1 and not any(segment.has_journal for segment in playable):
            self._report.add_finding(self._root, "missing", f"{len(playable)} segments have no journal")

    def _check_events(self) -> None:
        shown, signed = self._state.events, self._signed_state.events
        for number in sorted(shown.keys() | signed.keys()):
            if number not in shown:
                change = f"{signed[number]} was unlocked"
            elif number not in signed or shown[number].to_entry() != signed[number].to_entry():
                change = f"{shown[number]} was {'changed' if number in signed else 'locked'}"
            else:
                continue
            detail = f"{change} without a signature, as on a laptop or just before a power cut"
            self._report.add_finding(self._root / LEDGER_NAME, "unsigned", detail, False)

    def _check_presence(self, segments: list[SegmentReport], current: LedgerState) -> None:
        state = self._state
        recorded = RangeSet(
            [(state.first_counter, state.last_counter)] if state.first_counter <= state.last_counter else []
        )
        self._report.deleted = recorded.subtract(state.retained).count_members()
        pinned_counters = {counter for _, counter in self.links}

        def is_recorded_segment(segment: SegmentReport) -> bool:
            """A matching counter is not enough: a restart can reuse the counter of an unsealed segment."""
            segment_id = get_segment_id(segment.path)
            if segment_id[1] in pinned_counters:
                return segment_id in self.links
            return bool(segment.key) or segment.has_failed or self._predates_ledger(segment)

        found = RangeSet.of(
            sorted(int(segment.path.stem) for segment in filter(is_recorded_segment, segments))
        )
        for first, last in state.retained.intersect(current.retained).subtract(found).get_ranges():
            detail = f"{_describe_counters(first, last)} absent, but not deleted by the recorder"
            self._report.add_finding(self._root, "missing", detail)

    def _check_ledger_end(self, segments: list[SegmentReport], current: LedgerState) -> None:
        """The ledger may lag behind the segments, but each start of the recorder brings it up to date."""
        ledger = self._root / LEDGER_NAME
        later = [
            segment for segment in segments if segment.key and int(segment.path.stem) > current.last_counter
        ]
        if len({segment.start.boot for segment in later}) > 1:
            detail = (
                f"the ledger ends at segment {current.last_counter}, but the recorder has restarted since"
            )
            self._report.add_finding(ledger, "missing", detail)
        elif any(s.is_closed or int(s.path.stem) > current.last_counter + len(later) for s in later):
            detail = (
                f"the ledger ends at segment {current.last_counter}, so later removals cannot be detected"
            )
            self._report.add_finding(ledger, "torn", detail, False)
