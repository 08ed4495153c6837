"""The store, its segments and their journals."""

import errno
import random
import shutil
from contextlib import closing
from datetime import UTC, datetime
from fractions import Fraction

import pytest

from mlvcd import FormatError
from mlvcd.codec.container import Header
from mlvcd.codec.demuxer import Damage
from mlvcd.codec.gop import Gop
from mlvcd.errors import StoreError
from mlvcd.media.picture import VideoFormat
from mlvcd.model.package import get_package_name, read_package
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.store.layout import MARKER_NAME, create_store
from mlvcd.store.listing import list_store
from mlvcd.store.log import json_lines
from mlvcd.store.segments.entries import GpsEntry
from mlvcd.store.segments.writer import CodedFrame, SegmentWriter, WriterStats
from mlvcd.store.store import Store
from mlvcd.util.range_set import RangeSet
from support.common import SIZE, flip_bits, read_records
from support.simulated import (
    DEVICE_KEY,
    UTC_2027,
    NoSyncDisk,
    SimulatedClock,
    SimulatedRecorder,
    list_counters,
)

HEADER = Header(VideoFormat(SIZE, Fraction(30)), 1, 30, Gop(), nonce=0)


@pytest.fixture
def root(tmp_path):
    assert create_store(tmp_path / "store")
    return tmp_path / "store"


def record_segments(root, segments=1):
    """Record segments of three frames each, and return the path of the last."""
    recorder = SimulatedRecorder(root, fps=30, segment=0.1).record(segments / 10)
    recorder.stop()
    return recorder.writers[0].stats.path


def read_entries(segment):
    return list(
        json_lines.iterate_entries(
            json_lines.read_file(segment.with_suffix(".journal")), segment.read_bytes()[:64]
        )
    )


def test_opening_a_directory_without_a_store_writes_nothing(tmp_path):
    with pytest.raises(StoreError, match=r"not a store.*mlvcd init"):
        Store(tmp_path, ["cam0"], DEVICE_KEY)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("marker", "message"), [("{", "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "format 2")]
)
def test_foreign_marker_is_rejected_and_unchanged(root, marker, message):
    (root / MARKER_NAME).write_text(marker)
    with pytest.raises(StoreError, match=message):
        create_store(root)
    assert (root / MARKER_NAME).read_text() == marker


def test_empty_marker_is_accepted(root):
    (root / MARKER_NAME).write_bytes(b"")
    assert record_segments(root).name == "00000001.mlvc"


def test_second_recorder_cannot_open_the_store(root):
    with closing(Store(root, ["cam0"], DEVICE_KEY)), pytest.raises(StoreError, match="in use"):
        Store(root, ["cam1"], DEVICE_KEY)


def test_counter_continues_after_a_restart_and_headers_are_unique(root):
    record_segments(root, 2)
    (root / "cam0" / "00000007.journal").touch()
    assert record_segments(root).name == "00000008.mlvc"
    assert len({path.read_bytes()[:64] for path in root.glob("cam0/*.mlvc")}) == 3


def test_counter_is_not_reused_after_its_files_are_deleted(root):
    record_segments(root, 2)
    shutil.rmtree(root / "cam0")
    assert record_segments(root).name == "00000003.mlvc"


def test_only_the_marker_is_world_readable(root):
    record_segments(root)
    assert [path.name for path in root.rglob("*") if path.stat().st_mode & 0o007] in ([], [MARKER_NAME])


def test_damaged_decoder_is_rewritten(root, model):
    for _ in range(2):  # before the ledger knows it, and after
        (root / get_package_name(model.id)).write_bytes(b"torn")
        with closing(Store(root, ["cam0"], DEVICE_KEY)) as store:
            store.save_decoder(model)
        assert read_package(root / get_package_name(model.id)).decoder_graph == model.decoder_graph


def test_unreadable_segment_does_not_prevent_recording(root, monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    SimulatedRecorder(root).record(15).crash()
    with monkeypatch.context() as patch:
        patch.setattr(
            json_lines,
            "read_file",
            lambda path, read=json_lines.read_file: (raise_io_error if "cam0" in str(path) else read)(path),
        )
        recorder = SimulatedRecorder(root).record(1)
        recorder.lock()
        recorder.stop()
        assert list_counters(root) == [1, 2, 3]


def test_deletion_of_an_open_segment_raises(root):
    recorder = SimulatedRecorder(root).record(1)
    recorder.writers[0].stats.path.unlink()
    with pytest.raises(OSError, match="deleted while it was being written"):
        recorder.record(1)
    recorder.crash()


def test_journal_has_clock_anchors_at_the_start_and_at_each_step(root):
    def write_frame(seconds, drops=0, opens=None, **options):
        writer.write(CodedFrame(drops, opens, seconds, 30, int(bool(opens)), b"x"), **options)

    clock = SimulatedClock(utc=110)  # the board boots in 1970, and then gets the date from NTP
    with closing(Store(root, ["cam0"], DEVICE_KEY, None, clock, NoSyncDisk())) as store:
        writer = SegmentWriter(store, HEADER, WriterStats("cam0"))
        write_frame(5.0, opens=30)
        clock.offset += 0.001
        writer.stats.pending_entries.append(GpsEntry(latitude=1, longitude=2, speed=None, frame=0))
        write_frame(5.1, drops=2, is_forced=True)
        clock.offset, clock.has_ntp = UTC_2027, True
        write_frame(5.5, drops=11)
        first = writer.stats.path
        write_frame(6.25, drops=1, opens=30)
        writer.close("stopped")
    stepped = {"monotonic_ns": 55 * 10**8, "utc_ns": (10 * UTC_2027 + 55) * 10**8, "source": "ntp"}
    assert read_entries(first)[1:-1] == [
        {"type": "clock", "frame": 0, "monotonic_ns": 5 * 10**9, "utc_ns": 105 * 10**9, "source": "system"},
        {"type": "idr", "frame": 3},
        {"type": "gps", "latitude": 1, "longitude": 2, "speed": None, "course": None, "frame": 3},
        {"type": "clock", "frame": 15, **stepped},
        {"type": "end", "frames": 17, "reason": "rotated"},
    ]


def test_segment_without_a_journal_keeps_its_records_and_start_time(root):
    segment = record_segments(root)
    segment.with_suffix(".journal").unlink()
    with DatedSegmentReader(segment) as recording:
        assert recording.start == datetime.fromtimestamp(UTC_2027, UTC)
    assert len(read_records(segment)) == 3


def test_damaged_journal_yields_only_original_entries(root):
    other, segment = record_segments(root), record_segments(root)
    path, rng = segment.with_suffix(".journal"), random.Random(0)
    original, expected = path.read_bytes(), read_entries(segment)
    for _ in range(300):
        damaged = flip_bits(original, rng.randrange(len(original)), rng.randrange(256))
        path.write_bytes(damaged[: rng.randrange(2 * len(original))])
        assert all(entry in expected for entry in read_entries(segment))
    shutil.copy(other.with_suffix(".journal"), path)
    assert read_entries(segment) == []
    assert len(read_records(segment)) == 3


@pytest.mark.parametrize("offset", [0, 9, 53, 57])
def test_header_copy_in_the_journal_replaces_a_damaged_header(root, offset):
    segment = record_segments(root)
    segment.write_bytes(flip_bits(segment.read_bytes(), offset, 0xFF))
    with DatedSegmentReader(segment) as recording:
        damage, *found = recording.scan()
        assert recording.header.video == HEADER.video
    assert type(damage) is Damage
    assert [item.number for item in found] == [0, 1, 2]


def test_empty_segment_raises_format_error(root):
    segment = record_segments(root)
    segment.write_bytes(b"")
    with pytest.raises(FormatError, match="the file is empty"):
        DatedSegmentReader(segment)


def test_range_set_matches_a_builtin_set():
    rng, ranges, expected_set = random.Random(0), RangeSet(), set()
    for _ in range(3000):
        first = rng.randrange(40)
        span = range(first, first + rng.choice([1, 1, 2, 9]))
        assert ranges.overlaps(first, span[-1]) == bool(expected_set & set(span))
        if rng.random() < 0.5:
            ranges.add(first, span[-1])
            expected_set |= set(span)
        else:
            ranges.discard(first, span[-1])
            expected_set -= set(span)
        assert list(RangeSet(ranges.get_ranges())) == sorted(expected_set)
        assert len(ranges.get_ranges()) == sum(counter - 1 not in expected_set for counter in expected_set)


def test_range_set_intersection_and_difference_match_a_builtin_set():
    rng = random.Random(0)
    for _ in range(500):
        left, right = ({rng.randrange(20) for _ in range(rng.randrange(30))} for _ in range(2))
        assert list(RangeSet.of(left).intersect(RangeSet.of(right))) == sorted(left & right)
        assert list(RangeSet.of(left).subtract(RangeSet.of(right))) == sorted(left - right)
        assert RangeSet.of(left).count_members() == len(left)


@pytest.mark.parametrize("directory_name", ["entr\u00e9e", "entre\u0301e", "entr\u00c3\u00a9e"])
def test_non_ascii_camera_is_listed_and_deleted_in_any_file_system_encoding(root, directory_name):
    SimulatedRecorder(root, cameras=["entr\u00e9e"]).record(20).stop()
    (root / "entr\u00e9e").rename(root / directory_name)
    assert list_counters(root) == [1, 2]
    SimulatedRecorder(root, cameras=["entr\u00e9e"], quota=1).record(1).stop()
    assert list_counters(root) == [3]


def test_ledger_summary_of_a_segment_without_a_journal_has_no_boot(root):
    SimulatedRecorder(root).record(5).crash()
    (root / "cam0" / "00000001.journal").write_bytes(b"")
    SimulatedRecorder(root).record(1).stop()
    assert list_store(root).segments[0].summary.boot is None
