"""Power cuts at seeded points, on a disk that drops, tears and reorders what was not synced."""

import errno
import os
import random
import shutil
from contextlib import suppress

import pytest

from mlvcd import FormatError
from mlvcd.codec.container import Record
from mlvcd.evidence.verifier import verify_path
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.store.layout import LOCK_BACKUP_NAME, create_store
from mlvcd.store.ledger.lock_backup import read_backup
from mlvcd.store.listing import list_store
from support.simulated import DEVICE_KEY, PowerCutDisk, SimulatedClock, SimulatedRecorder, list_counters

SEED_COUNT, BOOT_COUNT, CUTS_PER_BOOT = 10, 5, 20  # 1,000 in all
CALLS_PER_BOOT = 330  # approximate; the first boot's cuts begin with the empty store


def read_playable_payloads(path):
    """The payloads before the first damage."""
    payloads = []
    with suppress(FormatError, FileNotFoundError), DatedSegmentReader(path) as recording:
        for item in recording.scan():
            if isinstance(item, Record) and item.number == len(payloads):
                payloads.append(item.payload)
    return payloads


def measure_lost_seconds(recorder: SimulatedRecorder, image, now):
    """The maximum over all cameras."""
    lost = {writer.stats.camera: now - recorder.origin for writer in recorder.writers}
    for name, frames in recorder.written_frames.items():
        payloads = read_playable_payloads(image / name)[: len(frames)]
        assert payloads == [payload for _, payload in frames[: len(payloads)]]
        if payloads:
            lost[name.parent.name] = now - frames[len(payloads) - 1][0] - 1 / recorder.fps
        # Frames older than one second may be missing only if retention deleted their segment.
        required_count = sum(now - uptime > 1 for uptime, _ in frames)
        assert len(payloads) >= required_count or int(name.stem) not in recorder.catalog.ledger.state.retained
    return max(lost.values())


def check_evidence(image):
    report = verify_path(image, [DEVICE_KEY.public_key])
    assert report.failures == []
    assert {finding.kind for finding in report.findings} <= {"torn", "unsigned"}


def check_restart(image, cameras, events, boot):
    before = {path: path.read_bytes() for path in image.glob("*/*") if path.suffix != ".jsonl"}
    assert events <= {listed.event.id for listed in list_store(image).events}
    segments = list_store(image).segments
    newest = max((segment.counter for segment in segments), default=0)
    last_footage = [s.counter for s in segments if s.summary.frame_count and s.summary.boot == boot][-1:]
    recorder = SimulatedRecorder(image, cameras=cameras).record(1)
    recorder.stop()
    assert recorder.store.recovered_event_ids == []
    assert all(int(name.stem) > newest for name in recorder.written_frames)
    assert before == {path: path.read_bytes() for path in before}
    check_evidence(image)
    assert set(last_footage) <= set(list_counters(image, locked=True))


def simulate_boot(root, directory, rng, lost_seconds):
    """Returns the image that the next boot starts from."""
    clock, cameras = SimulatedClock(), rng.choice([("front",), ("front", "rear")])
    disk, images, events = PowerCutDisk(root, clock, rng), [], set()
    recorder, calls, cuts = None, iter(range(10**6)), set(rng.sample(range(CALLS_PER_BOOT), CUTS_PER_BOOT))

    def cut_power_if_due():
        if next(calls) in cuts:
            images.append(directory / f"image-{len(lost_seconds)}")
            disk.write_crash_image(images[-1])
            lost_seconds.append(measure_lost_seconds(recorder, images[-1], clock.now) if recorder else 0)
            check_evidence(images[-1])
            copy = shutil.copytree(images[-1], directory / "trial")
            locked_ids = events & recorder.catalog.locks.events.keys() if recorder else set()
            check_restart(copy, cameras, locked_ids, clock.boot)
            shutil.rmtree(copy)

    disk.before_each_call = cut_power_if_due
    recorder = SimulatedRecorder(
        root, clock, disk, cameras=cameras, fps=15, segment=2, quota=150_000, before=1, after=1
    )
    recorder.payload_bytes = (20, 1200)
    while len(images) < CUTS_PER_BOOT:
        recorder.record(0.4)
        if rng.random() < 0.1:
            events.add(recorder.lock().id)
    recorder.crash()
    return images.pop(rng.randrange(CUTS_PER_BOOT))


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_power_cut_loses_at_most_one_second_and_passes_verification(tmp_path, seed):
    rng, root, lost_seconds = random.Random(seed), tmp_path / "store", []
    create_store(root)
    for _ in range(BOOT_COUNT):
        root = simulate_boot(root, tmp_path, rng, lost_seconds)
    print(f"lost at most {max(lost_seconds):.2f} s, mean {sum(lost_seconds) / len(lost_seconds):.2f} s")
    assert len(lost_seconds) == BOOT_COUNT * CUTS_PER_BOOT
    assert max(lost_seconds) <= 1


class FullDisk(PowerCutDisk):
    """Allocates whole blocks, and has `block_count` of them."""

    BLOCK_BYTES = 1024

    def __init__(self, root, clock, rng, block_count):
        super().__init__(root, clock, rng)
        self.block_count = block_count

    def get_free_bytes(self, directory):
        sizes = (len(file.content) for file in self.files.values() if not file.is_removed)
        return self.BLOCK_BYTES * (self.block_count - sum(-(-size // self.BLOCK_BYTES) for size in sizes))

    def write(self, descriptor, data):
        self.before_each_call()
        content = self._get_file(descriptor).content
        if not (free_bytes := self.get_free_bytes(self.root) + -len(content) % self.BLOCK_BYTES):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        content += data[:free_bytes]
        return os.write(descriptor, data[:free_bytes])


def test_a_power_cut_on_a_full_disk_leaves_no_deletion_unrecorded(tmp_path):
    root, image, clock, removed_names = tmp_path / "store", tmp_path / "image", SimulatedClock(), []
    create_store(root)
    disk = FullDisk(root, clock, random.Random(0), block_count=120)
    remove_file = disk.remove

    def remove_and_cut_power(path):
        remove_file(path)
        disk.sync_directory(path.parent)
        removed_names.append(path.name)
        disk.write_crash_image(image)
        check_evidence(image)
        shutil.rmtree(image)

    disk.remove = remove_and_cut_power
    recorder = SimulatedRecorder(root, clock, disk, segment=5, keep_free=0, before=1, after=1)
    recorder.payload_bytes = (500, 1500)
    event = recorder.record(5).lock()
    recorder.record(200).stop()
    assert sum(name.endswith(".mlvc") for name in removed_names) > 20
    assert LOCK_BACKUP_NAME in removed_names
    assert list(read_backup(root).changes) == [event.id]


@pytest.fixture
def unclosed_segment(tmp_path):
    recorder = SimulatedRecorder(tmp_path, fps=10).record(10).record(0.5)
    recorder.crash()
    return recorder.writers[0].stats.path, list(recorder.written_frames.values())[-1]


def test_every_complete_record_is_readable_after_truncation(unclosed_segment):
    path, frames = unclosed_segment
    content = path.read_bytes()
    for size in range(0, len(content) + 1, 7):
        path.write_bytes(content[:size])
        record_count = max(0, size - 64) // 216
        assert read_playable_payloads(path) == [payload for _, payload in frames[:record_count]]
        assert [s.summary.frame_count for s in list_store(path.parent.parent).segments] == [100, record_count]


@pytest.mark.parametrize("kept_bytes", [0, 30, 64, 64 + 216, 64 + 216 + 50])
def test_zeroed_tail_is_listed_up_to_the_damage_and_recording_continues(
    tmp_path, unclosed_segment, kept_bytes
):
    path, _ = unclosed_segment
    path.write_bytes(path.read_bytes()[:kept_bytes] + bytes(4096))
    listed = [s.summary.frame_count for s in list_store(tmp_path).segments]
    assert listed == [100, kept_bytes // 280]
    SimulatedRecorder(tmp_path).record(1).stop()
    assert list_counters(tmp_path) == [1, 2, 3]
