"""Damage to a store's metadata files loses no lock, and does not stop the recording."""

import errno
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mlvcd.errors import StoreError
from mlvcd.evidence.verifier import verify_path
from mlvcd.model.package import get_package_name, pack_model, read_package
from mlvcd.store import store
from mlvcd.store.events.event import Clip, FootageRange
from mlvcd.store.layout import (
    LEDGER_NAME,
    LOCK_BACKUP_NAME,
    MARKER_CONTENT,
    MARKER_NAME,
    check_marker,
    create_store,
)
from mlvcd.store.ledger import pages, writer
from mlvcd.store.ledger.offline import lock_offline, unlock_offline
from mlvcd.store.listing import list_store
from mlvcd.store.log import json_lines
from support.common import flip_bits
from support.simulated import DEVICE_KEY, SimulatedRecorder, list_counters

SEED_COUNT = int(os.environ.get("MLVCD_TEST_DAMAGE_SEEDS", "8"))
WINDOW = {"before": 6, "after": 6}
LOCKED = [1, 4, 5, 6]
FOOTAGE_QUOTA = 110_000
FILE_PATTERNS = {
    "marker": MARKER_NAME,
    "ledger": f"{LEDGER_NAME}/*",
    "backup": LOCK_BACKUP_NAME,
    "journal": "cam0/*.journal",
    "decoder": "model-*.zip",
}


def lock_with_journal_entry(recorder: SimulatedRecorder, label):
    """As the daemon does, which also writes the event to the journal."""
    event = recorder.lock(label=label)
    recorder.writers[0].stats.pending_entries.append(event.build_journal_entry())
    return event


@pytest.fixture(scope="module", params=[64_000, 2500], ids=["one page", "several pages"])
def template(request, tmp_path_factory):
    """Event 1 is unlocked again, event 2 holds segments 4 to 6, and event 3 a range in segment 1."""
    root = tmp_path_factory.mktemp("template")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "PAGE_BYTES", request.param)
        recorder = SimulatedRecorder(root, **WINDOW).record(20)
        lock_with_journal_entry(recorder, "unlocked")
        recorder.record(25).catalog.unlock_events(1)
        lock_with_journal_entry(recorder, "van")
        event, _ = recorder.record(30).catalog.lock_range(FootageRange(1, 1, 1, 3, Clip(1, 1)), "range")
        recorder.writers[0].stats.pending_entries.append(event.build_journal_entry())
        recorder.record(15).stop()
    assert list_counters(root, locked=True) == LOCKED
    return root


@pytest.fixture
def root(template, tmp_path):
    return shutil.copytree(template, tmp_path / "store")


def record_until_overwritten(root, model=None, quota=FOOTAGE_QUOTA):
    """Records until no unlocked segment of the template is left. Returns the events that were rebuilt."""
    check_marker(root)  # as the daemon does; a SimulatedRecorder would create a new store
    recorder = SimulatedRecorder(root, quota=10**9, events_quota=10**9, **WINDOW)
    if model:
        recorder.store.save_decoder(model)
    recorder.catalog.policy = replace(
        recorder.catalog.policy, quota=quota + recorder.catalog.inventory.shared_bytes
    )
    recorder.payload_bytes = (2000, 2000)
    recorder.record(30).stop()
    assert list_counters(root)[-1] == 12
    assert min(list_counters(root, locked=False)) > 9
    return recorder.store.recovered_event_ids


def damage_file(path, rng):
    content = path.read_bytes()
    offset = rng.randrange(len(content))
    start = offset // 512 * 512
    block = content[start : start + rng.choice([512, 4096])]
    match rng.choice(["flip", "zero", "noise", "truncate", "truncate line", "append", "remove", "symlink"]):
        case "flip":
            path.write_bytes(flip_bits(content, offset, 1 << rng.randrange(8)))
        case "zero":
            path.write_bytes(content[:start] + bytes(len(block)) + content[start + len(block) :])
        case "noise":
            path.write_bytes(content[:start] + rng.randbytes(len(block)) + content[start + len(block) :])
        case "truncate":
            path.write_bytes(content[:offset])
        case "truncate line":
            path.write_bytes(content[: content.rfind(b"\n", 0, offset) + 1])
        case "append":
            path.write_bytes(content + rng.randbytes(100))
        case "remove":
            path.unlink()
        case "symlink":
            path.unlink()
            path.symlink_to("nowhere")


@pytest.mark.parametrize("kinds", ["marker", "ledger", "backup", "journal", "marker ledger journal"])
def test_random_damage_loses_no_lock_and_recording_continues(template, tmp_path, kinds):
    for seed in range(SEED_COUNT):
        rng, root = random.Random(f"{kinds} {seed}"), shutil.copytree(template, tmp_path / str(seed))
        for kind in kinds.split():
            paths = sorted(root.glob(FILE_PATTERNS[kind]))
            for path in rng.sample(paths, rng.randint(1, len(paths))):
                damage_file(path, rng)
        record_until_overwritten(root)
        assert set(list_counters(root, locked=True)) >= set(LOCKED), seed
        assert {listed.event.label for listed in list_store(root).events} >= {"van", "range"}, seed


def test_random_decoder_damage_is_repaired_and_loses_no_lock(template, tmp_path, model, monkeypatch):
    package = pack_model(model, with_encoder=False)
    monkeypatch.setattr(store, "pack_model", lambda *_, **__: package)  # packing takes most of the time
    for seed in range(SEED_COUNT):
        root = shutil.copytree(template, tmp_path / str(seed))
        recorder = SimulatedRecorder(root)
        recorder.store.save_decoder(model)
        recorder.stop()
        damage_file(root / get_package_name(model.id), random.Random(seed))
        record_until_overwritten(root, model)
        assert list_counters(root, locked=True) == LOCKED
        assert (root / get_package_name(model.id)).read_bytes() == package


def zero_start_of_pages(root):
    for page in (root / LEDGER_NAME).iterdir():
        page.write_bytes(bytes(4096) + page.read_bytes()[4096:])


def zero_pages(root):
    for page in (root / LEDGER_NAME).iterdir():
        page.write_bytes(bytes(page.stat().st_size))


def remove_ledger(root):
    shutil.rmtree(root / LEDGER_NAME)


def remove_ledger_and_marker(root):
    remove_ledger(root)
    (root / MARKER_NAME).unlink()


def replace_ledger_with_file(root):
    remove_ledger(root)
    (root / LEDGER_NAME).touch()


@pytest.mark.parametrize(
    "damage",
    [zero_start_of_pages, zero_pages, remove_ledger, remove_ledger_and_marker, replace_ledger_with_file],
)
def test_events_of_a_lost_ledger_are_recovered_exactly(root, damage):
    expected = [listed.event.to_entry() for listed in list_store(root).events]
    damage(root)
    surviving = {listed.event.id for listed in list_store(root).events}
    assert set(record_until_overwritten(root)) == {2, 3} - surviving
    assert sorted((e.event.to_entry() for e in list_store(root).events), key=lambda e: e["id"]) == expected


@pytest.mark.parametrize("damage", [zero_pages, remove_ledger])
def test_locks_are_recovered_from_journals_without_the_backup(root, damage):
    damage(root)
    (root / LOCK_BACKUP_NAME).unlink()
    assert 2 in record_until_overwritten(root, quota=FOOTAGE_QUOTA + 30_000)
    (event,) = (listed.event for listed in list_store(root).events if listed.event.label == "van")
    assert event.id == 2
    assert list(event.segments) == [4, 5, 6]
    assert set(list_counters(root, locked=True)) >= set(LOCKED)


def test_unreadable_ledger_loses_no_lock(root, monkeypatch):
    bad_pages, read = set((root / LEDGER_NAME).iterdir()), json_lines.read_file

    def read_or_fail(path):
        if path in bad_pages:
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    monkeypatch.setattr(json_lines, "read_file", read_or_fail)
    record_until_overwritten(root)
    assert list_counters(root, locked=True) == LOCKED


@pytest.mark.parametrize("backup", ["current", "absent", "stale"])
def test_an_intact_ledger_is_never_overridden(root, backup):
    stale = (root / LOCK_BACKUP_NAME).read_bytes()
    recorder = SimulatedRecorder(root)
    recorder.catalog.unlock_events(2)
    recorder.stop()
    if backup != "current":
        (root / LOCK_BACKUP_NAME).write_bytes(stale) if backup == "stale" else (
            root / LOCK_BACKUP_NAME
        ).unlink()
    assert record_until_overwritten(root) == []
    assert list_counters(root, locked=True) == [1]


def test_offline_changes_survive_the_loss_of_the_ledger(root):
    unlock_offline(root, 2)
    remove_ledger(root)
    assert lock_offline(root, [8], list_store(root).segments[7], 1, "laptop") == 4
    remove_ledger(root)
    record_until_overwritten(root)
    assert list_counters(root, locked=True) == [1, 8]


def test_backup_size_is_bounded(tmp_path):
    recorder = SimulatedRecorder(tmp_path).record(1)
    for _ in range(100):
        recorder.catalog.unlock_events(recorder.lock().id)
    recorder.stop()
    assert (tmp_path / LOCK_BACKUP_NAME).stat().st_size < 5000


def test_store_opens_with_any_single_bit_error_in_the_marker(tmp_path):
    for bit in range(8 * len(MARKER_CONTENT)):
        (tmp_path / MARKER_NAME).write_bytes(flip_bits(MARKER_CONTENT, bit // 8, 1 << bit % 8))
        assert not create_store(tmp_path)


@pytest.mark.parametrize(
    "content", [bytes(len(MARKER_CONTENT)), MARKER_CONTENT.replace(b": 1", b": 3"), b"{"]
)
def test_a_damaged_marker_is_reported_until_the_recorder_repairs_it(root, content):
    (root / MARKER_NAME).write_bytes(content)
    assert list_counters(root, locked=True) == LOCKED
    assert [finding.path for finding in verify_path(root, [DEVICE_KEY.public_key]).failures] == [
        str(root / MARKER_NAME)
    ]
    SimulatedRecorder(root).record(1).stop()
    assert verify_path(root, [DEVICE_KEY.public_key]).failures == []


@pytest.mark.parametrize("content", [MARKER_CONTENT.replace(b": 1", b": 2"), b'{"format": 3}'])
def test_newer_format_is_rejected_despite_a_valid_ledger(root, content):
    (root / MARKER_NAME).write_bytes(content)
    for open_store in (SimulatedRecorder, list_store):
        with pytest.raises(StoreError, match="has store format"):
            open_store(root)
    assert (root / MARKER_NAME).read_bytes() == content


@pytest.mark.parametrize("is_own_name", [False, True])
@pytest.mark.parametrize("kind", ["dangling symlink", "symlink loop", "directory"])
def test_non_file_with_a_decoder_name_does_not_prevent_recording(tmp_path, model, kind, is_own_name):
    create_store(tmp_path)
    path = tmp_path / (get_package_name(model.id) if is_own_name else "model-old.zip")
    path.mkdir() if kind == "directory" else path.symlink_to(path if kind == "symlink loop" else "nowhere")
    recorder = SimulatedRecorder(tmp_path)
    recorder.store.save_decoder(model)
    recorder.record(1).stop()
    assert list_counters(tmp_path) == [1]
    assert read_package(tmp_path / get_package_name(model.id)).id == model.id


def append_unsigned_events(root, changes):
    """Each of `changes` replaces fields of a valid entry."""
    entry = list_store(root).events[0].event.to_entry()
    number = pages.list_page_numbers(root)[-1] + 1
    lines = (json_lines.pack_entry(pages.get_page_salt(number), entry | fields) for fields in changes)
    pages.get_page_path(root, number).write_bytes(b"".join(lines))


@pytest.mark.parametrize(("event_count", "last"), [(1, 10**12), (900, 90_000)])
def test_oversized_event_ranges_are_clipped_to_existing_segments(root, event_count, last):
    append_unsigned_events(root, ({"id": 10 + n, "segments": [[1, last]]} for n in range(event_count)))
    SimulatedRecorder(root).record(1).stop()
    assert list(list_store(root).events[-1].event.segments) == list(range(1, 10))


@pytest.mark.parametrize(
    "fields",
    [
        {"segments": [[9, 1]]},
        {"segments": [[1, float("inf")]]},
        {"uptime": float("nan")},
        {"until": float("inf")},
        {"label": ["a"]},
        {"trigger": {}},
        {"clip": [-1, 1]},
        {"id": 10**400},
    ],
)
def test_a_malformed_event_is_ignored(root, fields):
    append_unsigned_events(root, [{"id": 10} | fields])
    assert [listed.event.id for listed in list_store(root).events] == [2, 3]


def test_decoder_repair_needs_no_space_for_a_second_copy(tmp_path, model, monkeypatch):
    create_store(tmp_path)
    (path := tmp_path / get_package_name(model.id)).write_bytes(bytes(1000))
    write_bytes = Path.write_bytes

    def write_unless_full(self, content):
        if path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(self, content)

    recorder = SimulatedRecorder(tmp_path, before=60, after=0).record(25)
    recorder.lock()
    monkeypatch.setattr(Path, "write_bytes", write_unless_full)
    recorder.store.save_decoder(model)
    recorder.stop()
    assert list_counters(tmp_path, locked=True) == [1, 2, 3]
