"""`export --original` and the checks of what it writes, mostly on the store that `record_trips` creates."""

import json
import random
import shutil
import zipfile
from pathlib import Path

import pytest

from mlvcd import FormatError, MlvcdError
from mlvcd.evidence.verifier import verify_path
from mlvcd.export.archive import export_original
from mlvcd.export.video import ExportOptions
from mlvcd.playback.timeline import Timeline
from mlvcd.store.events.event import FootageRange
from mlvcd.store.layout import CLOCKS_NAME
from mlvcd.store.ledger.offline import lock_offline
from mlvcd.store.listing import list_store
from mlvcd.store.manifest import MANIFEST, ExportManifest
from support.common import flip_bits
from support.footage import read_mp4, read_picture_number
from support.simulated import DEVICE_KEY, PowerCutDisk, SimulatedClock, SimulatedRecorder, list_counters


def list_findings(path):
    return {
        (finding.kind, Path(finding.path).name)
        for finding in verify_path(path, [DEVICE_KEY.public_key]).findings
    }


def list_failures(path):
    return {
        (finding.kind, Path(finding.path).name)
        for finding in verify_path(path, [DEVICE_KEY.public_key]).failures
    }


def export_store(root, output, **options):
    return export_original(output, Timeline(root).select_all(), ExportOptions(**options))


@pytest.fixture(scope="module")
def event_zip(trips, tmp_path_factory):
    path = tmp_path_factory.mktemp("delivered") / "event.zip"
    export_original(path, Timeline(trips).select_event(1), ExportOptions())
    return path


@pytest.fixture
def unpacked(event_zip, tmp_path):
    with zipfile.ZipFile(event_zip) as delivered:
        delivered.extractall(tmp_path / "copies")
    return tmp_path / "copies"


@pytest.fixture
def copies(trips, tmp_path):
    export_original(tmp_path / "copies", Timeline(trips).select_counters(1, 3), ExportOptions())
    return tmp_path / "copies"


@pytest.fixture
def small_zip(tmp_path):
    SimulatedRecorder(tmp_path / "store", segment=1).record(2).stop()
    export_store(tmp_path / "store", tmp_path / "small.zip")
    return tmp_path / "small.zip"


def test_the_zip_verifies_as_delivered_and_only_its_video_and_note_are_unsigned(event_zip):
    assert list_findings(event_zip) == {("unsigned", "front.mp4"), ("unsigned", "README.txt")}


def test_the_zip_holds_a_video_of_the_event(unpacked):
    numbers = [read_picture_number(rgb) for _, rgb in read_mp4(unpacked / "front.mp4")[0]]
    assert numbers == [24 if number in (25, 26) else number for number in range(20, 40)]


@pytest.mark.parametrize(
    "text",
    ["open front.mp4", "mlvcd verify", DEVICE_KEY.public_key, "event 1 (button)  2027-01-15T08"],
    ids=lambda text: "key" if text == DEVICE_KEY.public_key else None,
)
def test_the_readme_explains_playback_and_verification(unpacked, text):
    assert text in (unpacked / "README.txt").read_text(encoding="utf-8")


def test_copies_keep_their_event(trips, unpacked):
    copied, expected = (list_store(root).events[0] for root in (unpacked, trips))
    assert copied.event.to_entry() == expected.event.to_entry()
    assert copied.utc == expected.utc


def test_a_copy_of_copies_keeps_the_signatures(mlvcd, unpacked):
    assert mlvcd("export copies again --event 1 --original")[0] == 0
    assert list_findings(Path("again")) == {("unsigned", "README.txt")}


def test_an_export_discloses_no_other_event(tmp_path):
    session = SimulatedRecorder(tmp_path / "store", segment=1, before=0, after=0).record(1)
    session.lock(label="private matter")
    session.record(3).lock(label="crash")
    session.stop()
    export_original(tmp_path / "a.zip", Timeline(tmp_path / "store").select_event(2), ExportOptions())
    assert b"private matter" not in (tmp_path / "a.zip").read_bytes()


def test_the_manifest_bytes_are_stable():
    manifest = ExportManifest({"a": "00"}, {}, {"file a": "AA=="})
    assert manifest.serialize() == (
        b'{\n "format": 1,\n "files": {\n  "a": "00"\n },\n "events": [],\n'
        b' "attestations": {\n  "file a": "AA=="\n }\n}'
    )


def edit_json(path, change):
    members = json.loads(path.read_text())
    change(members)
    path.write_text(json.dumps(members))


def redate_copies(copies):
    edit_json(
        copies / CLOCKS_NAME, lambda clocks: clocks.update({boot: [1.7e9 + 1e8, "gps"] for boot in clocks})
    )
    edit_json(copies / MANIFEST, lambda manifest: manifest["files"].pop(CLOCKS_NAME))


def test_a_changed_clock_fails(copies):
    redate_copies(copies)
    assert list_failures(copies) == {("altered", CLOCKS_NAME)}


@pytest.mark.parametrize("target", [".", "front", "front/00000001.mlvc"])
def test_a_changed_clock_without_its_signature_is_unproved(copies, target):
    redate_copies(copies)
    edit_json(copies / MANIFEST, lambda manifest: manifest["attestations"].clear())
    assert any("(gps), is unproved" in finding.detail for finding in verify_path(copies / target).findings)


@pytest.mark.parametrize("counter", [1, 2, 3])
def test_a_removed_segment_is_missing(copies, counter):
    for path in copies.glob(f"front/0000000{counter}.*"):
        path.unlink()
    assert ("missing", f"0000000{counter}.mlvc") in list_failures(copies)


def test_a_removed_manifest_is_missing(copies):
    (copies / MANIFEST).unlink()
    assert list_failures(copies) == {("missing", MANIFEST)}


def test_a_part_of_an_event_is_partial(tmp_path):
    session = SimulatedRecorder(tmp_path / "store", segment=1, after=0).record(3)
    session.lock()
    session.stop()
    export_original(tmp_path / "copies", Timeline(tmp_path / "store").select_counters(1, 2), ExportOptions())
    details = [finding.detail for finding in verify_path(tmp_path / "copies").findings]
    assert "the export has only 2 of the 3 segments of event 1 (manual)" in details


def test_an_offline_lock_is_exported_as_unsigned(card, tmp_path):
    lock_offline(card, [4], list_store(card).segments[3], 0, "mine")
    export_original(tmp_path / "copies", Timeline(card).select_counters(4, 4), ExportOptions())
    assert list_findings(tmp_path / "copies") == {("unsigned", MANIFEST), ("unsigned", "README.txt")}


def test_segments_deleted_during_the_export_are_omitted_with_a_note(tmp_path):
    root = tmp_path / "store"
    SimulatedRecorder(root, segment=1).record(5).stop()

    def delete_segments():
        for path in root.glob("cam0/0000000[23].*"):
            path.unlink()

    result = export_store(root, tmp_path / "a.zip", on_progress=delete_segments)
    assert result.segments == [1, 4, 5]
    assert "segments 2 to 3 were deleted during the export, and are omitted" in result.notes
    assert list_findings(tmp_path / "a.zip") == {("partial", "00000003.mlvc"), ("unsigned", "README.txt")}


def test_a_segment_without_a_header_is_copied_with_the_others(tmp_path):
    SimulatedRecorder(tmp_path / "store", segment=1).record(3).stop()
    path = tmp_path / "store/cam0/00000002.mlvc"
    path.write_bytes(bytes(path.stat().st_size))
    assert export_store(tmp_path / "store", tmp_path / "copies").segments == [1, 2, 3]


def test_a_video_above_the_length_limit_is_omitted_with_a_note(trips, tmp_path, monkeypatch):
    monkeypatch.setattr("mlvcd.export.archive.MAX_VIDEO_SECONDS", 1)
    result = export_store(trips, tmp_path / "a.zip")
    assert result.videos == []
    assert result.notes[0].startswith("there is no front.mp4")


@pytest.mark.parametrize("seed", range(2))
def test_the_originals_of_a_store_verify_after_any_power_cut(tmp_path, seed):
    """The power is cut at half of the disk calls, so some cuts precede a segment's first seal."""
    root, rng, clock = tmp_path / "store", random.Random(seed), SimulatedClock(0)
    SimulatedRecorder(root, segment=1).record(1.5).crash()
    disk, images = PowerCutDisk(root, clock, rng), []

    def cut_power():
        if rng.random() < 0.5:
            images.append(tmp_path / f"image-{len(images)}")
            disk.write_crash_image(images[-1])

    disk.before_each_call = cut_power
    session = SimulatedRecorder(
        root, clock, disk, cameras=("cam0", "rear"), fps=4, segment=1, before=1, after=1
    )
    session.record(1).lock()
    clock.offset, clock.has_ntp = 1.8e9, True
    session.record(1.25).crash()
    assert images
    for image in images:
        if rng.random() < 0.3:
            SimulatedRecorder(image).record(0.5).stop()
        export_store(image, tmp_path / f"{image.name}-copies")
        assert list_failures(image) | list_failures(tmp_path / f"{image.name}-copies") == set(), image


@pytest.mark.parametrize("journal_line_count", [0, 2])
def test_a_segment_that_was_killed_before_its_first_seal_passes_in_a_copy(tmp_path, journal_line_count):
    root = tmp_path / "store"
    session = SimulatedRecorder(root)
    session.writers[0].sync_if_due = lambda: None
    session.record(0.5).crash()
    path = root / "cam0/00000001.journal"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:journal_line_count]))
    export_store(root, tmp_path / "copies")
    assert list_failures(root) == set()
    assert list_failures(tmp_path / "copies") == set()


def test_a_directory_that_was_compressed_again_verifies(copies, tmp_path):
    path = Path(shutil.make_archive(tmp_path / "again", "zip", tmp_path, "copies"))
    with zipfile.ZipFile(path, "a") as again:
        again.writestr("__MACOSX/copies/._README.txt", b"")
    assert list_findings(path) == {("unsigned", "README.txt")}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["README.txt", "readme.TXT", "../README.txt", "cam0/./a", "C:a", "cam0\\a"])
def test_a_member_that_could_replace_another_fails(small_zip, name):
    with zipfile.ZipFile(small_zip, "a") as changed:
        changed.writestr(name, b"forged")
    assert [kind for kind, _ in list_failures(small_zip)] == ["altered"]


def test_a_zip_that_expands_too_far_is_refused(small_zip, monkeypatch):
    monkeypatch.setattr("mlvcd.evidence.unzip.MAX_EXPANSION_BYTES", 0)
    with zipfile.ZipFile(small_zip, "a", zipfile.ZIP_DEFLATED) as changed:
        changed.writestr("zeros", bytes(1_000_000))
    with pytest.raises(FormatError, match="too much for an export"):
        verify_path(small_zip)


def test_a_damaged_zip_fails_or_holds_the_same_files(small_zip):
    original, rng, expected = small_zip.read_bytes(), random.Random(0), verify_path(small_zip)
    verified_count = 0
    for _ in range(150):
        offset = len(original) - 1 - rng.randrange(rng.choice([500, len(original)]))
        small_zip.write_bytes(
            rng.choice([original[:offset], *[flip_bits(original, offset, 1 << rng.randrange(8))] * 5])
        )
        try:
            report = verify_path(small_zip)
        except MlvcdError:
            continue
        assert report.failures or report == expected, offset
        verified_count += 1
    assert verified_count


def test_a_fuzzed_manifest_is_verified_and_listed_without_a_crash(tmp_path):
    session = SimulatedRecorder(tmp_path / "store", segment=1).record(1)
    session.lock()
    session.stop()
    export_store(tmp_path / "store", tmp_path / "copies")
    path, rng = tmp_path / "copies" / MANIFEST, random.Random(0)
    original = path.read_text()
    values = [
        None,
        -1,
        10**400,
        1e999,
        "x",
        "\0",
        [],
        [[1, 10**12]],
        {},
        {"../a": 1},
        {"\0": 1},
        [1e308, "gps"],
    ]
    for _ in range(200):
        manifest = json.loads(original)
        target = rng.choice([manifest, manifest["events"][0], manifest["attestations"]])
        target[rng.choice(list(target))] = rng.choice(values)
        path.write_text(json.dumps(manifest))
        assert verify_path(path.parent).segments == len(list_store(path.parent).segments) == 1


def test_export_waits_for_the_end_of_an_open_event(mlvcd, monkeypatch):
    session = SimulatedRecorder(Path("store"), segment=2, before=0, after=5).record(1)
    session.lock()
    monkeypatch.setattr("time.sleep", session.record)
    status, output, error = mlvcd("export store copies --event 1 --original --json")
    session.stop()
    assert status == 0
    assert error == "waiting 4.50 s for the end of event 1 (manual)\n"
    assert json.loads(output)["segments"] == list_counters(Path("store"), locked=True) == [1, 2, 3]


@pytest.mark.parametrize("is_running", [False, True])
def test_an_event_that_ends_early_reports_the_missing_seconds(mlvcd, monkeypatch, is_running):
    session = SimulatedRecorder(Path("store"), after=5).record(1)
    session.lock()
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    if not is_running:
        session.crash()
    output = mlvcd("export store copies --event 1 --original")[1]
    session.crash()
    assert "the last 4.50 s of event 1 (manual) are missing" in output


def test_a_range_lock_exports_its_exact_range(mlvcd, card):
    footage = FootageRange.parse(
        {"first": 1, "last": 2, "segment": 1, "seconds": 1.9, "before": 0.2, "after": 0.3}
    )
    number = lock_offline(card, [1, 2], list_store(card).segments[0], footage.seconds, None, footage.clip)
    assert mlvcd(f"export card a.mp4 --event {number}")[0] == 0
    assert [read_picture_number(rgb) for _, rgb in read_mp4("a.mp4")[0]] == [17, 18, 19, 20, 21]


def test_a_camera_name_verifies_in_unicode_nfd(mlvcd):
    SimulatedRecorder(Path("store"), cameras=("entr\u00e9e",)).record(1).stop()
    Path("store/entr\u00e9e").rename("store/entre\u0301e")
    assert mlvcd("export store copies --original --camera entre\u0301e")[0] == 0
    Path("copies/entr\u00e9e").rename("copies/entre\u0301e")
    assert list_failures(Path("store")) == set()
    assert list_failures(Path("copies")) == set()
