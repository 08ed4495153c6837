"""The findings of `verify`. The edits here keep the formats valid, and recompute every checksum."""

import json
import random
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest

from mlvcd import FormatError, MlvcdError, Reader, UsageError
from mlvcd.codec.container import Muxer
from mlvcd.evidence.verifier import verify_path
from mlvcd.store.ledger.offline import lock_offline
from mlvcd.store.ledger.pages import get_page_salt
from mlvcd.store.listing import list_store
from mlvcd.store.log import json_lines
from mlvcd.store.log.keys import DeviceKey, load_or_create_key, parse_public_key
from mlvcd.store.segments.timestamps import ClockAnchor
from mlvcd.util.clock_offset import ClockOffset
from support.common import MLVCD_COMMAND, ROOT, flip_bits, read_records
from support.simulated import DEVICE_KEY, UTC_2027, SimulatedRecorder


@pytest.fixture
def root(tmp_path):
    """Segments 4 and 6 are not closed, and have frames after their last seals."""
    root = tmp_path / "store"
    SimulatedRecorder(root, fps=10, segment=1).record(3.8).crash()
    session = SimulatedRecorder(root, fps=10, segment=1).record(1.8)
    session.crash()
    return root


def get_segment_path(root, counter, suffix=".mlvc"):
    return root / "cam0" / f"{counter:08d}{suffix}"


def list_failures(path, *trusted):
    return [
        (finding.kind, finding.path.rpartition("/")[2]) for finding in verify_path(path, trusted).failures
    ]


def rewrite_records(path, change):
    header, items = path.read_bytes()[:64], [(r.q, r.flags, r.payload) for r in read_records(path)]
    muxer = Muxer(header)
    path.write_bytes(header + b"".join(muxer.pack_frame(*record) for record in change(items)))


def rewrite_entries(path, salt, change):
    items = list(json_lines.iterate_entries(path.read_bytes(), salt))
    path.write_bytes(b"".join(json_lines.pack_entry(salt, entry) for entry in change(items)))


def test_the_tail_after_a_crash_is_torn_and_the_rest_is_signed(root):
    report = verify_path(root, [DEVICE_KEY.public_key])
    assert [(finding.kind, finding.failed) for finding in report.findings] == [("torn", False)] * 2
    assert report.segments == report.signed == 6
    assert list(report.keys) == [DEVICE_KEY.public_key]
    assert 56 - 2 * 5 <= report.signed_frames < 56


def test_any_flipped_bit_in_any_file_is_found(root):
    rng = random.Random(0)
    paths = sorted(path for path in root.rglob("*") if path.is_file() and path.name != "locks.jsonl")
    assert {path.suffix for path in paths} == {".mlvc", ".journal", ".jsonl", ".json"}
    for path in paths:
        original = path.read_bytes()
        for offset in [0, len(original) - 1, *rng.sample(range(len(original)), 40)]:
            path.write_bytes(flip_bits(original, offset, 1 << rng.randrange(8)))
            try:
                assert list_failures(root), (path, offset)
                assert path.parent.name != "cam0" or list_failures(path.with_suffix(".mlvc")), (path, offset)
            except MlvcdError:
                assert path.name == "mlvcd-store.json"
        path.write_bytes(original)


EDITS = {
    "a frame replaced": lambda items: [items[0], (30, 0, b"forged"), *items[2:]],
    "a frame removed": lambda items: items[:1] + items[2:],
    "frames swapped": lambda items: [items[0], items[2], items[1], *items[3:]],
    "truncated": lambda items: items[:3],
    "many frames added": lambda items: items * 9,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("counter", [1, 4, 6])
def test_an_edit_is_found_in_the_store_and_in_a_copy_of_the_clip(root, tmp_path, edit, counter):
    rewrite_records(get_segment_path(root, counter), EDITS[edit])
    assert [name for _, name in list_failures(root)] == [get_segment_path(root, counter).name]
    for suffix in (".journal", ".mlvc"):
        clip = shutil.copy(get_segment_path(root, counter, suffix), tmp_path / f"clip{suffix}")
    assert list_failures(clip, DEVICE_KEY.public_key)


def test_the_unsigned_tail_is_pinned_once_the_recorder_has_started_again(root):
    rewrite_records(get_segment_path(root, 4), lambda items: [*items[:-1], (30, 0, b"forged")])
    assert list_failures(root) == [("altered", "00000004.mlvc")]


@pytest.mark.parametrize("counter", [2, 4, 6])
def test_a_changed_date_is_found(root, counter):
    def backdate_entries(items):
        return [{**entry, "utc_ns": 1} if entry["type"] == "clock" else entry for entry in items]

    rewrite_entries(
        get_segment_path(root, counter, ".journal"),
        get_segment_path(root, counter).read_bytes()[:64],
        backdate_entries,
    )
    assert list_failures(root) == [("altered", get_segment_path(root, counter).name)]


@pytest.mark.parametrize("counter", [1, 3, 5])
def test_a_truncated_closed_segment_is_altered_and_not_torn(root, counter):
    path = get_segment_path(root, counter)
    rewrite_entries(path.with_suffix(".journal"), path.read_bytes()[:64], lambda items: items[:3])
    rewrite_records(path, lambda items: items[:6])
    assert list_failures(root) == list_failures(path) == [("altered", path.name)]


@pytest.mark.parametrize("counter", range(1, 7))
@pytest.mark.parametrize("suffixes", [(".mlvc",), (".journal",), (".mlvc", ".journal")])
def test_a_missing_segment_or_journal_is_found(root, counter, suffixes):
    for suffix in suffixes:
        get_segment_path(root, counter, suffix).unlink()
    assert [kind for kind, _ in list_failures(root)] == ["missing" if ".mlvc" in suffixes else "altered"]


def test_a_missing_segment_is_still_reported_after_more_recording(root):
    for suffix in (".mlvc", ".journal"):
        get_segment_path(root, 6, suffix).unlink()
    SimulatedRecorder(root).record(20).stop()
    assert list_failures(root) == [("missing", "store")]


@pytest.mark.parametrize("directory", ["cam0", "ledger.d"])
def test_a_missing_directory_is_found(root, directory):
    shutil.rmtree(root / directory)
    assert {kind for kind, _ in list_failures(root)} == {"missing"}


def test_a_renumbered_segment_or_one_from_another_store_is_altered(root, tmp_path):
    SimulatedRecorder(tmp_path / "other", fps=10, segment=1).record(2).stop()
    for suffix in (".mlvc", ".journal"):
        shutil.copy(get_segment_path(tmp_path / "other", 2, suffix), get_segment_path(root, 2, suffix))
        shutil.copy(get_segment_path(root, 1, suffix), get_segment_path(root, 5, suffix))
    assert list_failures(root) == [("altered", "00000002.mlvc"), ("altered", "00000005.mlvc")]


def test_a_deletion_cannot_be_forged(root):
    for suffix in (".mlvc", ".journal"):
        get_segment_path(root, 1, suffix).unlink()
    forged = {"type": "deleted", "segments": [[1, 1]], "reason": "quota"}
    (page,) = root.glob("ledger.d/*")
    original = page.read_bytes()
    for change in (lambda items: [*items, forged], lambda items: [*items[:-1], forged, items[-1]]):
        page.write_bytes(original)
        rewrite_entries(page, get_page_salt(1), change)
        assert ("missing", "store") in list_failures(root)


def test_a_directory_of_copied_segments_is_checked_as_a_chain(root, tmp_path):
    copies = shutil.copytree(root / "cam0", tmp_path / "copies")
    (copies / "00000001.mlvc").unlink()
    assert list_failures(copies, DEVICE_KEY.public_key) == []
    (copies / "00000003.mlvc").unlink()
    assert list_failures(copies, DEVICE_KEY.public_key) == [("missing", "00000003.mlvc")]


def test_another_key_is_found(root):
    other = DeviceKey()
    assert {kind for kind, _ in list_failures(get_segment_path(root, 1), other.public_key)} == {"key"}
    SimulatedRecorder(root, key=other).record(1).stop()
    assert {kind for kind, _ in list_failures(root) + list_failures(root, DEVICE_KEY.public_key)} == {"key"}
    assert list_failures(root, DEVICE_KEY.public_key, other.public_key) == []


def test_an_unsigned_file_passes_its_checksums_but_no_key(tmp_path, recorded):
    path = tmp_path / "a.mlvc"
    path.write_bytes(recorded)
    assert list_failures(path) == []
    assert list_failures(path, DEVICE_KEY.public_key) == [("key", "a.mlvc")]
    path.write_bytes(flip_bits(recorded, 500))
    assert list_failures(path) == [("damaged", "a.mlvc")]
    path.write_text("notes")
    with pytest.raises(FormatError, match=r"not an \.mlvc file"):
        verify_path(path)


def test_fuzzed_entries_are_verified_and_listed_without_a_crash(root):
    rng, values = random.Random(0), [None, -1, 10**30, 1e999, "x", [], [[]], [[2, 1]], {}, {"a": 1}, True]
    logs = {
        get_segment_path(root, n, ".journal"): get_segment_path(root, n).read_bytes()[:64] for n in (2, 4, 6)
    }
    logs[root / "ledger.d" / "00000001.jsonl"] = get_page_salt(1)

    def corrupt_entry(items):
        entry = rng.choice(items)
        entry[rng.choice(list(entry))] = rng.choice(values)
        return items

    for _ in range(400):
        path = rng.choice(list(logs))
        original = path.read_bytes()
        rewrite_entries(path, logs[path], corrupt_entry)
        assert verify_path(root).segments == len(list_store(root).segments) == 6
        path.write_bytes(original)


def test_the_key_is_generated_once_with_private_permissions(tmp_path):
    path = tmp_path / "keys" / "device.pem"
    assert load_or_create_key(path).public_key == load_or_create_key(path).public_key
    assert path.stat().st_mode & 0o777 == 0o600
    assert path.parent.stat().st_mode & 0o777 == 0o700
    path.write_text("torn")
    with pytest.raises(MlvcdError, match="not an Ed25519 key"):
        load_or_create_key(path)
    assert path.read_text() == "torn"


def test_public_key_parsing_ignores_case_whitespace_and_a_bom(tmp_path):
    (tmp_path / "key.txt").write_text(
        f"{DEVICE_KEY.public_key[:32]}\r\n{DEVICE_KEY.public_key[32:]}\r\n", "utf-8-sig"
    )
    assert {
        parse_public_key(text) for text in (f" {DEVICE_KEY.public_key.upper()} ", f"{tmp_path}/key.txt")
    } == {DEVICE_KEY.public_key}
    with pytest.raises(UsageError, match="64 hex digits"):
        parse_public_key(DEVICE_KEY.public_key[:-1])


def test_a_signed_store_of_an_earlier_release_lists_verifies_and_takes_new_segments(tmp_path, monkeypatch):
    key = "3a14f5457f25ccf01794274ca84097a2fbd2925e30c31118de944a63de27cf61"
    expected = json.loads((ROOT / "tests/data/store-signed.json").read_text())
    monkeypatch.chdir(tmp_path)
    root = shutil.copytree(ROOT / "tests/data/store-signed", Path("store-signed"))
    actual = json.loads(subprocess.check_output([*MLVCD_COMMAND, "list", root, "--json"]))
    for kind in ("segments", "events"):
        assert all(new.items() >= old.items() for new, old in zip(actual[kind], expected[kind], strict=True))
    for listed in expected["segments"]:
        with Reader(listed["path"]) as reader:
            assert len(list(reader)) == listed["frames"]
    assert [finding.kind for finding in verify_path(root, [key]).findings] == ["torn", "torn"]
    SimulatedRecorder(root).record(1).stop()
    assert list_failures(root, key, DEVICE_KEY.public_key) == []


def truncate_ledger_before(root, counter):
    def truncate_entries(entries):
        return entries[: [entry.get("segment") for entry in entries].index(counter)]

    rewrite_entries(root / "ledger.d/00000001.jsonl", get_page_salt(1), truncate_entries)


def remove_segments(root, *counters):
    for counter in counters:
        for suffix in (".mlvc", ".journal"):
            get_segment_path(root, counter, suffix).unlink()


@pytest.mark.parametrize("restarts", [0, 1])
def test_segments_that_were_removed_with_their_ledger_entries_are_missing(tmp_path, restarts):
    SimulatedRecorder(tmp_path, segment=1).record(7).stop()
    remove_segments(tmp_path, 3, 4)
    truncate_ledger_before(tmp_path, 3)
    for _ in range(restarts):
        SimulatedRecorder(tmp_path).record(1).stop()
    assert [kind for kind, _ in list_failures(tmp_path, DEVICE_KEY.public_key)] == ["missing"]


def test_a_ledger_that_ends_before_a_restart_is_missing_its_end(root):
    truncate_ledger_before(root, 3)
    assert list_failures(root) == [("missing", "ledger.d")]


def test_a_ledger_that_was_replaced_by_a_new_one_is_missing(root):
    shutil.rmtree(root / "ledger.d")
    SimulatedRecorder(root).record(1).stop()
    assert list_failures(root) == [("missing", "ledger.d")]


@pytest.mark.parametrize("name", ["aaa/00000001.mlvc", "aaa/00000099.mlvc", "cam0/00000099.mlvc"])
@pytest.mark.parametrize("restarts", [0, 1])
def test_an_encoded_video_in_a_store_fails(root, recorded, name, restarts):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(recorded)
    for _ in range(restarts):
        SimulatedRecorder(root).record(1).stop()
    assert list_failures(root) == [("altered", Path(name).name)]


@pytest.mark.parametrize("patterns", [["*/*.journal"], ["*/*.journal", "ledger.d/*"]])
def test_a_store_without_its_journals_fails_even_without_a_key(root, patterns):
    for path in [path for pattern in patterns for path in root.glob(pattern)]:
        path.unlink()
    assert list_failures(root)


def append_entry(path, salt, entry):
    path.write_bytes(path.read_bytes() + json_lines.pack_entry(salt, entry))


def test_an_unsigned_index_entry_cannot_redate_a_segment(root):
    page = root / "ledger.d/00000001.jsonl"
    entry = next(json_lines.iterate_entries(page.read_bytes(), get_page_salt(1), "ended"))
    append_entry(page, get_page_salt(1), {**entry, "clock": [entry["clock"][0] - 3600, "gps"]})
    assert list_failures(root) == [("altered", "00000001.mlvc")]


def test_a_date_that_comes_from_the_unsigned_tail_is_reported_with_the_signed_date(root):
    path = get_segment_path(root, 6)
    entry = ClockAnchor(7, 11.7, ClockOffset(UTC_2027 + 3590, "gps")).to_entry()
    append_entry(path.with_suffix(".journal"), path.read_bytes()[:64], entry)
    assert [finding.detail for finding in verify_path(root).findings if finding.kind == "unsigned"] == [
        "the date, 2027-01-15T09:00:01.000+00:00 (gps), is unproved; "
        "signed entries give 2027-01-15T08:00:01.000+00:00 (system)"
    ]


def test_the_line_of_the_last_seal_cannot_hold_other_text(root):
    path, header = get_segment_path(root, 6, ".journal"), get_segment_path(root, 6).read_bytes()[:64]
    *lines, last = path.read_bytes().splitlines(keepends=True)
    body = last[:-1] + b' {"type":"clock"'
    path.write_bytes(b"".join(lines) + body + b',"crc":"%08x"}\n' % zlib.crc32(header + body))
    assert list_failures(root) == [("altered", "00000006.mlvc")]


def test_a_decoder_in_a_camera_directory_is_checked(card):
    (decoder,) = card.glob("model-*.zip")
    (card / "front" / decoder.name).write_bytes(b"another decoder")
    assert list_failures(card) == [("altered", decoder.name)]


def test_an_offline_lock_is_reported_as_unsigned(root):
    number = lock_offline(root, [1], list_store(root).segments[0], 0, None)
    (finding,) = [finding for finding in verify_path(root).findings if finding.kind == "unsigned"]
    assert not finding.failed
    assert f"event {number} (manual) was locked" in finding.detail
