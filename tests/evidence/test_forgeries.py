"""Invariant: everything that readers show is covered by a signature that `verify` checked, or is reported.

Each seeded forgery must fail `verify`, or else every value that it changed must have a finding of its own,
or be of a kind that docs/evidence.md names as beyond proof.
"""

import hashlib
import random
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from mlvcd import FormatError, MlvcdError
from mlvcd.codec.container import Record
from mlvcd.evidence.segment import check_segment
from mlvcd.evidence.verifier import verify_path
from mlvcd.export.archive import export_original
from mlvcd.export.gpx import read_points
from mlvcd.export.video import ExportOptions
from mlvcd.playback.seeking import SeekableSegment
from mlvcd.playback.timeline import Timeline, TimelineSegment
from mlvcd.store.layout import CLOCKS_NAME
from mlvcd.store.listing import list_store
from mlvcd.store.log import json_lines
from mlvcd.store.manifest import MANIFEST
from mlvcd.store.segments.entries import GpsEntry
from support.common import ROOT
from support.forgery import EDITS, Forger
from support.simulated import DEVICE_KEY, UTC_2027, SimulatedClock, SimulatedRecorder

DECODER = "model-00000001.zip"
FORGERY_COUNTS = {"store": 1200, "directory": 600, "zip": 300}
# As docs/evidence.md names them.
UNSIGNED_TAIL, EARLIER_STATE = "The tail after the last seal", "An earlier state"
SMALLER_EXPORT, OTHER_CARD = "A smaller export", "Footage from another card"
NO_EFFECT = "A change with no effect"


class Observation(NamedTuple):
    subject: str  # a relative path, or `event N`
    aspect: str
    frame: int | None
    value: object


def record_card(root):
    """Two cameras and two boots. The first boot is dated late, and both end in a crash."""
    for utc in (0, UTC_2027 + 100):
        options = {"cameras": ("front", "rear"), "fps": 10, "segment": 1, "before": 0.5, "after": 0.5}
        session = SimulatedRecorder(root, SimulatedClock(utc), hard_stops=0, **options)
        session.payload_bytes = (8, 24)
        (root / DECODER).write_bytes(b"decoder")
        digest = hashlib.sha256(b"decoder").hexdigest()
        session.catalog.ledger.record({"type": "file", "name": DECODER, "sha256": digest})

        def add_fix(session=session):
            if session.frame_index % 3 == 0:
                fix = GpsEntry(latitude=48 + session.frame_index / 1e4, longitude=11, speed=9, frame=0)
                session.writers[0].stats.pending_entries.append(fix)

        session.record(1.5, add_fix).lock(label="red van")
        if not utc:
            session.clock.offset, session.clock.has_ntp = UTC_2027, True
        session.record(1.3 if not utc else 0.3, add_fix).crash()
    return root


def read_files(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def write_files(root, files, previous):
    for name in previous.keys() - files.keys():
        (root / name).unlink()
        with suppress(OSError):
            (root / name).parent.rmdir()
    for name, content in files.items():
        if previous.get(name) != content:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)


def observe_segment(listed, name):
    yield Observation(name, "date", None, listed.start and (round(listed.start, 3), listed.clock.source))
    yield Observation(name, "length", None, listed.summary.frame_count)
    with suppress(FormatError), SeekableSegment(TimelineSegment(listed, listed.start or 0)) as segment:
        for item in segment.scan():
            if isinstance(item, Record):
                seconds = round(segment.get_timestamp(item.number) - segment.get_timestamp(0), 3)
                yield Observation(name, "picture", item.number, (item.q, item.flags, item.payload, seconds))
        for point in read_points(segment):
            yield Observation(name, "position", point.frame, point[2:])


def get_event_date(event, utc):
    return Observation(f"event {event.id}", "date", None, utc and round(utc, 3))


def observe_root(root, is_export):
    """Return all that `list`, `export` and the web page read from `root`, and the videos of an export."""
    observed = set()
    with suppress(MlvcdError):
        listing = list_store(root)
        for listed in listing.segments:
            observed.update(observe_segment(listed, Path(listed.path).relative_to(root).as_posix()))
        for event, utc in listing.events:
            details = event.trigger, event.label, event.uptime, event.clip
            observed.add(Observation(f"event {event.id}", "event", None, details))
            observed.add(get_event_date(event, utc))
            observed.update(
                Observation(f"event {event.id}", "lock", counter, True) for counter in event.segments
            )
    for path in [*root.rglob(DECODER), *(root.glob("*.mp4") if is_export else ())]:
        observed.add(Observation(path.relative_to(root).as_posix(), "file", None, path.read_bytes()))
    return observed


class Oracle:
    """Classifies the observations that differ from those of the unmodified `root`."""

    def __init__(self, root, is_export, other_card):
        self.root, self.is_export, self.files = root, is_export, read_files(root)
        self.observed = observe_root(root, is_export)
        self.other_observed = observe_root(other_card, False)
        self.signed_frames = {
            name: check_segment(root / name).signed_frames for name in self.files if name.endswith(".mlvc")
        }
        # The dates and events that signed entries gave at some earlier time.
        listing = list_store(root)
        self.earlier_observed = {get_event_date(event, event.get_utc(None)) for event, _ in listing.events}
        for listed in listing.segments:
            clock = listed.summary.clock
            own = listed._replace(start=clock.to_utc(listed.summary.uptime), clock=clock)
            self.earlier_observed.update(observe_segment(own, Path(own.path).relative_to(root).as_posix()))
        for name in [name for name in self.files if name.startswith("ledger.d") or name == CLOCKS_NAME]:
            lines = self.files[name].splitlines(keepends=True)
            for count in range(len(lines)):
                if not count or b'"seal"' in lines[count - 1]:
                    (root / name).write_bytes(b"".join(lines[:count]))
                    self.earlier_observed |= observe_root(root, is_export)
            (root / name).write_bytes(self.files[name])

    def classify_changes(self, files, findings):
        observed = observe_root(self.root, self.is_export)
        added = observed - self.observed
        replaced = {item[:3] for item in added}
        removed = {item for item in self.observed - observed if item[:3] not in replaced}
        outcomes = {self._classify_added(item, findings) for item in added}
        return outcomes | {self._classify_removed(item, files, findings) for item in removed} or {NO_EFFECT}

    def _filter_findings(self, item, findings):
        return [f for f in findings if f.path.endswith(f"/{item.subject}") or f"{item.subject} " in f.detail]

    def _classify_added(self, item, findings):
        matches = self._filter_findings(item, findings)
        is_unsigned = any(
            finding.kind == "unsigned" or " 0 frames are signed" in finding.detail for finding in matches
        )
        is_in_tail = item.aspect == "length" or (item.frame or -1) >= self.signed_frames.get(item.subject, 0)
        if item in self.other_observed:
            return OTHER_CARD
        if is_in_tail and any(finding.kind == "torn" for finding in matches):
            return UNSIGNED_TAIL
        if item.aspect in ("picture", "position") and item.subject in self.signed_frames:
            # Only a segment that has lost all its signatures may have other content, as a single frame.
            is_unsigned = is_unsigned and not check_segment(self.root / item.subject).key
        if is_unsigned:
            return "reported"
        return EARLIER_STATE if item in self.earlier_observed else f"unreported {item}"

    def _classify_removed(self, item, files, findings):
        if self._filter_findings(item, findings):
            return "reported"
        if self.is_export:
            return (
                SMALLER_EXPORT
                if files.get(MANIFEST) != self.files[MANIFEST]
                else f"unreported loss of {item}"
            )
        pages = [name for name in self.files if name.startswith("ledger.d")]
        if any(not files.get(name, b"").startswith(self.files[name]) for name in pages):
            return EARLIER_STATE
        return f"unreported loss of {item}"


@pytest.fixture(scope="module")
def other_card(tmp_path_factory):
    return record_card(tmp_path_factory.mktemp("other-card"))


def prepare_target(target, directory):
    root = record_card(directory / "store")
    if target == "store":
        return root
    export_original(directory / "export", Timeline(root).select_counters(1, 100), ExportOptions())
    return directory / "export"


def verify_as_delivered(target, root, files):
    if target != "zip":
        return verify_path(root, [DEVICE_KEY.public_key])
    with zipfile.ZipFile(root.with_suffix(".zip"), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return verify_path(root.with_suffix(".zip"), [DEVICE_KEY.public_key])


@pytest.mark.parametrize("target", FORGERY_COUNTS)
def test_every_forgery_is_reported_or_documented_as_beyond_proof(tmp_path, other_card, target):
    root, rng = prepare_target(target, tmp_path), random.Random(target)
    oracle, other_files = Oracle(root, target != "store", other_card), read_files(other_card)
    assert verify_as_delivered(target, root, oracle.files).failures == []
    on_disk, outcomes, used_edits = oracle.files, Counter(), set()
    for _ in range(FORGERY_COUNTS[target]):
        forger = Forger(dict(oracle.files), other_files, rng)
        edits = [forger.apply_random_edit() for _ in range(rng.choice([1, 1, 1, 2, 3]))]
        if rng.random() < 0.7:
            forger.update_manifest()
        write_files(root, forger.files, on_disk)
        on_disk = forger.files
        used_edits.update(edits)
        try:
            report = verify_as_delivered(target, root, forger.files)
        except MlvcdError:
            report = None
        if report is None or report.failures:
            outcomes["failed"] += 1
            continue
        changes = oracle.classify_changes(forger.files, report.findings)
        assert [change for change in changes if change.startswith("unreported")] == [], edits
        outcomes.update(changes)
    print(target, dict(outcomes))
    documentation = (ROOT / "docs/evidence.md").read_text()
    assert [
        name for name in outcomes.keys() - {"failed", "reported"} if f"**{name}" not in documentation
    ] == []
    assert len(used_edits) >= len(EDITS) - 2  # two apply only to a store, and two only to an export


@pytest.mark.parametrize("prefix", [b"torn\n", b'{"type":"note","text":'])
@pytest.mark.parametrize(
    "entry",
    [
        {"type": "gps", "frame": 0, "latitude": 1, "longitude": 1, "speed": 0},
        {"type": "clock", "frame": 0, "monotonic_ns": 0, "utc_ns": 1_790_000_000 * 10**9},
        {"type": "start", "boot": "another-boot"},
        {"type": "end", "frames": 500},
        {"type": "seal", "frames": 500, "bytes": 64},
    ],
    ids=lambda entry: entry["type"],
)
def test_an_unsigned_entry_about_signed_frames_fails(tmp_path, prefix, entry):
    SimulatedRecorder(tmp_path, fps=10).record(0.8).crash()
    path = tmp_path / "cam0/00000001.journal"
    content = path.read_bytes()
    path.write_bytes(content + prefix + json_lines.pack_entry(json_lines.find_header_copy(content), entry))
    assert [finding.kind for finding in verify_path(tmp_path).failures] == ["altered"]
