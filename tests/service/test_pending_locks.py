"""Lock requests that cannot reach the store at once."""

import threading
from contextlib import contextmanager

import pytest

from mlvcd.service.pending_locks import PendingLocks, RangeRequest
from mlvcd.service.store_worker import MAX_QUEUED_JOBS, StoreWorker
from mlvcd.store.events.event import Clip, FootageRange
from mlvcd.store.events.locks import LockRequest
from mlvcd.store.listing import list_store
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.store.store import Store
from support.common import wait_until
from support.simulated import (
    DEVICE_KEY,
    UTC_2027,
    NoSyncDisk,
    SimulatedClock,
    SimulatedRecorder,
    list_counters,
)


class RecordingListener:
    def __init__(self):
        self.events, self.failed_triggers = [], []

    def handle_lock(self, event):
        self.events.append(event)

    def handle_failed_lock(self, trigger, label, cause):
        self.failed_triggers.append(trigger)


def create_worker(directory, clock, listener):
    def open_store(policy):
        return Store(directory / "store", ["cam0"], DEVICE_KEY, policy, clock, NoSyncDisk())

    pending = PendingLocks(directory, directory / "store", clock)
    return StoreWorker(
        directory / "store", open_store, RetentionPolicy(before=12, after=0), listener, pending
    )


@contextmanager
def run_worker(worker):
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        wait_until(lambda: worker.has_opened)
        yield
    finally:
        worker.stop()
        thread.join()


@pytest.fixture
def clock(tmp_path):
    """The clock of a boot that has recorded 50 s."""
    session = SimulatedRecorder(tmp_path / "store").record(50)
    session.stop()
    return session.clock


@pytest.mark.parametrize("reboot", [False, True])
def test_a_pending_lock_is_applied_by_the_next_process(tmp_path, clock, reboot):
    worker = create_worker(tmp_path, clock, RecordingListener())
    worker.request_lock(LockRequest("button", "caf\u00e9", clock.now))
    worker.request_lock(RangeRequest(FootageRange(1, 1, 1, 3, Clip(1, 2)), "range"))
    assert worker.pending.save_requests().result() is None
    clock.now += 500
    worker = create_worker(tmp_path, SimulatedClock(0) if reboot else clock, RecordingListener())
    with run_worker(worker):
        pass
    events = [(e.event.label, e.utc - UTC_2027, e.event.clip) for e in list_store(tmp_path / "store").events]
    assert events == [("caf\u00e9", 49.5, None), ("range", 3, (1, 2))]
    assert list_counters(tmp_path / "store", locked=True) == [1, 4, 5]
    assert not worker.pending.path.exists()


def test_a_request_that_is_replayed_twice_creates_one_event(tmp_path, clock):
    worker, listener = create_worker(tmp_path, clock, RecordingListener()), RecordingListener()
    worker.request_lock(LockRequest("manual", None, clock.now))
    worker.request_lock(RangeRequest(FootageRange(1, 1, 1, 3), None))
    worker.pending.save_requests().result()
    saved = worker.pending.path.read_bytes()
    for _ in range(2):
        worker.pending.path.write_bytes(saved)
        with run_worker(create_worker(tmp_path, SimulatedClock(), listener)):
            pass
    assert [event.id for event in listener.events] == [1, 2]


@pytest.mark.parametrize("content", [b"\0\0", b"{}", b"[1]", b'[{"label": null}]', b"7"])
def test_a_damaged_file_of_pending_locks_does_not_stop_new_locks(tmp_path, clock, content):
    create_worker(tmp_path, clock, RecordingListener()).pending.path.write_bytes(content)
    worker = create_worker(tmp_path, clock, RecordingListener())
    with run_worker(worker):
        assert worker.request_lock(LockRequest("manual", None, clock.now)).result(60).id == 1


def test_a_failure_to_save_is_returned_with_its_cause(tmp_path):
    worker = create_worker(tmp_path / "absent", SimulatedClock(), RecordingListener())
    worker.request_lock(LockRequest("manual", None, 1))
    assert "No such file or directory" in worker.pending.save_requests().result()


def test_refused_locks_are_reported_and_continuous_motion_only_once(tmp_path):
    worker = create_worker(tmp_path, SimulatedClock(), listener := RecordingListener())
    for trigger in ["motion"] * 30 + ["button"] * (MAX_QUEUED_JOBS * 3 // 4 + 2):
        worker.request_lock(LockRequest(trigger, None, 1))
    worker.pending.save_requests().result()
    assert listener.failed_triggers == ["motion", "button", "button"]
