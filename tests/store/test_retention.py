"""Loop recording: the quota, the minimum free space and the maximum age."""

import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlvcd.evidence.verifier import verify_path
from mlvcd.store.layout import create_store
from mlvcd.store.ledger import pages, writer
from mlvcd.store.listing import list_store
from mlvcd.store.retention.quotas import Percentage
from support.common import ROOT, read_records
from support.simulated import (
    UTC_2027,
    YEAR_SECONDS,
    NoSyncDisk,
    PowerCutDisk,
    SimulatedClock,
    SimulatedRecorder,
    get_stored_bytes,
    list_counters,
)

DAY_SECONDS = 86400


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(writer, "PAGE_BYTES", 4000)


def is_consecutive(numbers):
    return numbers == list(range(numbers[0], numbers[-1] + 1))


@pytest.mark.parametrize("cameras", [("cam0",), ("front", "rear")])
def test_quota_holds_after_every_frame_and_the_oldest_is_deleted_first(tmp_path, cameras):
    SimulatedRecorder(tmp_path, cameras=cameras).record(30).stop()
    os.utime(tmp_path / cameras[0] / "00000001.mlvc", (2**31, 2**31))

    def check_quota():
        assert get_stored_bytes(tmp_path) <= 100_000

    SimulatedRecorder(tmp_path, cameras=cameras, quota=100_000).record(200, check_quota).stop()
    kept = list_counters(tmp_path)
    assert is_consecutive(kept)
    assert kept[-1] == 23 * len(cameras)
    assert get_stored_bytes(tmp_path) > 80_000
    assert len(list(tmp_path.glob("*/*.journal"))) == len(kept)
    report = verify_path(tmp_path)
    assert report.findings == []
    assert report.deleted == kept[0] - 1


def test_tiny_quota_keeps_the_open_segment(tmp_path):
    recorder = SimulatedRecorder(tmp_path, quota=1).record(35)
    assert list_counters(tmp_path) == [4]
    recorder.stop()
    assert len(read_records(tmp_path / "cam0" / "00000004.mlvc")) == 10


def test_foreign_files_and_symlinks_are_not_deleted(tmp_path):
    root, outside = tmp_path / "store", tmp_path / "outside"
    SimulatedRecorder(root).record(10).stop()
    shutil.copytree(root / "cam0", root / "kept")
    shutil.copytree(root / "cam0", outside)
    (root / "linked").symlink_to(outside)
    shutil.copy(outside / "00000001.mlvc", root / "cam0" / "crash.mlvc")
    (root / "cam0" / "00000002.mlvc").symlink_to(outside / "00000001.mlvc")
    (root / "cam0" / "00000003.mlvc").write_text("my notes")
    (root / "cam0" / "00000004.mlvc").mkdir()
    (root / "ledger.d" / "notes.txt").write_text("mine")
    owned = set(root.glob("cam0/00000001.*")) | set(root.glob("ledger.d/*.jsonl"))
    others = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*") if path not in owned}
    SimulatedRecorder(root, quota=1).record(100).stop()
    assert not (root / "cam0" / "00000001.mlvc").exists()
    assert others == {path: path.is_file() and path.read_bytes() for path in others if os.path.lexists(path)}


def test_segments_of_an_unconfigured_camera_are_deleted(tmp_path):
    SimulatedRecorder(tmp_path, cameras=["old"]).record(30).stop()
    SimulatedRecorder(tmp_path, cameras=["new"], quota=60_000).record(100).stop()
    assert {segment.camera for segment in list_store(tmp_path).segments} == {"new"}


@pytest.mark.parametrize(("keep_free", "min_free"), [(40_000, 40_000), (None, 25_000)])
def test_oldest_segments_are_deleted_when_the_disk_fills(tmp_path, keep_free, min_free):
    disk = NoSyncDisk(tmp_path, 100_000)
    SimulatedRecorder(tmp_path, disk=disk, keep_free=keep_free).record(200).stop()
    assert min_free - 1000 < disk.get_free_bytes(tmp_path) < min_free + 12_000
    assert list_counters(tmp_path)[-1] == 20


@pytest.mark.parametrize("restart", [False, True])
def test_no_frame_is_lost_when_another_process_fills_the_disk(tmp_path, restart):
    disk = NoSyncDisk(tmp_path, 200_000)
    recorder = SimulatedRecorder(tmp_path, disk=disk, keep_free=0).record(150)
    if restart:
        recorder.crash()
    (tmp_path / "other").write_bytes(bytes(disk.get_free_bytes(tmp_path)))
    recorder = SimulatedRecorder(tmp_path, disk=disk, keep_free=0) if restart else recorder
    recorder.record(100).stop()
    assert [segment.summary.frame_count for segment in list_store(tmp_path).segments][-10:] == [20] * 10
    assert verify_path(tmp_path).failures == []


def test_persistent_enospc_does_not_delete_all_segments(tmp_path):
    disk = NoSyncDisk()
    recorder = SimulatedRecorder(tmp_path, disk=disk, segment=1).record(100)

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    disk.write = raise_disk_full
    with pytest.raises(OSError, match="No space"):
        recorder.record(1)
    recorder.crash()
    assert len(list_counters(tmp_path)) > 60


def test_undeletable_file_does_not_stop_deletion(tmp_path):
    class UndeletableFileDisk(NoSyncDisk):
        def remove(self, path):
            if path.name == "00000002.mlvc":
                raise OSError(errno.EIO, "Input/output error", path)
            super().remove(path)

    SimulatedRecorder(tmp_path, disk=UndeletableFileDisk(), quota=1).record(50).stop()
    assert list_counters(tmp_path) == [2, 5]


@pytest.mark.parametrize("step", [10 * YEAR_SECONDS, -10 * YEAR_SECONDS])
def test_ten_year_clock_step_neither_empties_the_store_nor_stops_deletion(tmp_path, step):
    SimulatedRecorder(tmp_path).record(50).stop()
    recorder = SimulatedRecorder(
        tmp_path, SimulatedClock(UTC_2027 + 60), quota=150_000, max_age=DAY_SECONDS
    ).record(50)
    recorder.clock.offset += step
    recorder.record(70)
    assert list_counters(tmp_path)[0] < 5
    recorder.record(200).stop()
    kept = list_counters(tmp_path)
    assert is_consecutive(kept)
    assert kept[-1] == 37
    assert len(kept) > 12


def test_footage_expires_at_max_age_unless_locked(tmp_path):
    recorder = SimulatedRecorder(tmp_path, max_age=100, before=0, after=0).record(25)
    recorder.lock()
    recorder.record(175).stop()
    assert list_counters(tmp_path) in ([3, *range(first, 21)] for first in (9, 10))


@pytest.mark.parametrize(
    ("utc", "expected"),
    [(UTC_2027 + DAY_SECONDS - 100, [1, 2, 3]), (UTC_2027 + 2 * DAY_SECONDS, [3]), (0, [1, 2, 3])],
)
def test_age_across_a_reboot_needs_a_confirmed_clock(tmp_path, utc, expected):
    SimulatedRecorder(tmp_path, SimulatedClock(has_ntp=True)).record(20).stop()
    SimulatedRecorder(tmp_path, SimulatedClock(utc, has_ntp=True), max_age=DAY_SECONDS).record(10).stop()
    assert list_counters(tmp_path) == expected


def test_undated_footage_expires_with_the_uptime(tmp_path):
    SimulatedRecorder(tmp_path, SimulatedClock(0)).record(20).stop()
    SimulatedRecorder(tmp_path, SimulatedClock(0), max_age=100).record(115).stop()
    assert list_counters(tmp_path)[0] == 3


def test_ledger_size_is_bounded(tmp_path):
    recorder = SimulatedRecorder(tmp_path, segment=1, quota=60_000).record(1000)
    recorder.stop()
    assert get_stored_bytes(tmp_path / "ledger.d") < 30_000
    assert verify_path(tmp_path).findings == []


def test_segments_that_predate_the_ledger_are_listed_verified_and_deleted(tmp_path):
    root = shutil.copytree(ROOT / "tests/data/store-format-1", tmp_path / "store")
    (old,) = list_store(root).segments
    SimulatedRecorder(root).record(10).stop()
    assert list_store(root).segments[0] == old
    assert [(finding.kind, finding.failed) for finding in verify_path(root).findings] == [("unsigned", False)]
    SimulatedRecorder(root, quota=1).record(10).stop()
    assert list_counters(root) == [3]
    assert verify_path(root).findings == []


@pytest.mark.parametrize(("was_confirmed", "is_confirmed"), [(False, False), (True, False), (False, True)])
def test_an_unconfirmed_clock_that_is_forty_days_off_expires_nothing(tmp_path, was_confirmed, is_confirmed):
    SimulatedRecorder(tmp_path, SimulatedClock(has_ntp=was_confirmed)).record(20).stop()
    SimulatedRecorder(
        tmp_path, SimulatedClock(UTC_2027 + 40 * DAY_SECONDS, is_confirmed), max_age=30 * DAY_SECONDS
    ).record(10).stop()
    assert list_counters(tmp_path) == [1, 2, 3]


def test_recording_time_of_later_boots_counts_as_age_without_a_confirmed_clock(tmp_path):
    for _ in range(5):
        SimulatedRecorder(tmp_path, max_age=75).record(20).stop()
    assert list_counters(tmp_path) == list(range(2, 11))


def test_uptime_from_before_the_card_was_inserted_does_not_count_as_age(tmp_path):
    SimulatedRecorder(tmp_path).record(20).stop()
    clock = SimulatedClock()
    clock.now += 40 * DAY_SECONDS
    SimulatedRecorder(tmp_path, clock, max_age=30 * DAY_SECONDS).record(10).stop()
    assert list_counters(tmp_path) == [1, 2, 3]


def test_a_confirmed_date_expires_all_the_undated_footage_before_it(tmp_path):
    SimulatedRecorder(tmp_path, SimulatedClock(0), segment=0.5).record(110).stop()
    SimulatedRecorder(tmp_path, SimulatedClock(has_ntp=True)).record(10).stop()
    SimulatedRecorder(tmp_path, SimulatedClock(0)).record(10).stop()
    SimulatedRecorder(tmp_path, SimulatedClock(UTC_2027 + 2 * DAY_SECONDS, True), max_age=DAY_SECONDS).record(
        1
    ).stop()
    assert list_counters(tmp_path) == [222, 223]


def test_decoder_size_is_excluded_from_the_space_for_footage(tmp_path):
    (tmp_path / "model-00000000.zip").write_bytes(bytes(1_700_000))
    recorder = SimulatedRecorder(tmp_path, disk=NoSyncDisk(tmp_path, 1_900_000), before=0, after=0).record(5)
    recorder.lock()
    recorder.record(200).stop()
    assert list_counters(tmp_path, locked=True) == [1]
    assert 135_000 < get_stored_bytes(tmp_path) - 1_700_000 < 151_000


@pytest.mark.parametrize("limit", [{"quota": Percentage(40)}, {"keep_free": Percentage(60)}])
def test_percentage_limit_is_relative_to_disk_capacity(tmp_path, limit):
    SimulatedRecorder(tmp_path, disk=NoSyncDisk(tmp_path, 250_000), **limit).record(160).stop()
    assert 85_000 < get_stored_bytes(tmp_path) <= 101_000


def test_events_percentage_is_relative_to_the_space_for_footage(tmp_path):
    recorder = SimulatedRecorder(
        tmp_path, quota=200_000, events_quota=Percentage(10), before=3600, after=0
    ).record(100)
    recorder.lock()
    recorder.record(10).stop()
    assert list_counters(tmp_path, locked=True) == [9, 10]


def test_usage_is_computed_under_the_catalog_mutex(tmp_path):
    recorder, acquisitions = SimulatedRecorder(tmp_path, disk=(disk := NoSyncDisk())).record(1), []

    def try_mutex():
        if is_acquired := recorder.catalog._mutex.acquire(blocking=False):
            recorder.catalog._mutex.release()
        return is_acquired

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            disk, "get_free_bytes", lambda _: acquisitions.append(pool.submit(try_mutex).result()) or 10**12
        )
        recorder.drain_maintenance()
    recorder.stop()
    assert set(acquisitions) == {False}


def test_file_removals_are_synced(tmp_path):
    create_store(tmp_path)
    disk = PowerCutDisk(tmp_path, clock := SimulatedClock(), random.Random(0))

    def check_removals_are_synced():
        assert [path for path, file in disk.files.items() if file.is_removed] == []

    SimulatedRecorder(tmp_path, clock, disk, segment=1, quota=30_000).record(
        60, check_removals_are_synced
    ).stop()
    assert pages.list_page_numbers(tmp_path)[0] > 1
