"""A store and its exported originals, as the recorder wrote them before exports had a manifest.

GPS set the clock during segment 2, event 1 locks segments 1 to 4, and the recorder was killed in segment 5.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mlvcd import Reader
from mlvcd.evidence.verifier import verify_path
from support.common import ROOT
from support.footage import read_mp4

STORE = ROOT / "tests/data/store-gps"
ORIGINALS = ROOT / "tests/data/store-gps-originals.zip"
EXPECTED = json.loads(STORE.with_suffix(".json").read_text())


@pytest.fixture
def store(mlvcd):
    return shutil.copytree(STORE, Path(STORE.name))


@pytest.fixture
def originals(mlvcd):
    with zipfile.ZipFile(ORIGINALS) as archive:
        archive.extractall("originals")
    return Path("originals")


@pytest.mark.parametrize("kind", ["segments", "events"])
def test_the_listing_matches_the_frozen_json(mlvcd, store, kind):
    listed = json.loads(mlvcd(f"list {store} --json")[1])[kind]
    assert [{name: item[name] for name in EXPECTED[kind][0]} for item in listed] == EXPECTED[kind]


@pytest.mark.parametrize("segment", EXPECTED["segments"], ids=lambda segment: segment["counter"])
def test_the_store_decodes_to_the_same_pictures(segment):
    path = STORE.parent / segment["path"]
    with Reader(path) as reader, np.load(STORE.with_suffix(".npz")) as expected_luma:
        luma = np.stack([frame.picture.y for frame in reader]).astype(float)
        assert len(luma) == segment["frames"]
        assert np.mean((luma[[0, -1]] - expected_luma[path.stem]) ** 2) < 0.2  # 55 dB


def test_the_store_verifies(mlvcd, store):
    report = json.loads(mlvcd(f"verify {store} --key {EXPECTED['key']} --json")[1])
    assert report["ok"]
    assert report["signed"] == 6
    (finding,) = report["findings"]
    assert finding["kind"] == "torn"
    assert list(finding) == ["path", "kind", "detail", "failed"]
    assert list(report) == ["ok", "segments", "signed", "signed_frames", "deleted", "keys", "findings"]


def test_the_event_exports_with_its_positions(mlvcd, store):
    assert mlvcd(f"export {store} a.mp4 --event 1 --gps")[0] == 0
    frames, subtitles = read_mp4("a.mp4")
    assert len(frames) == 40
    assert subtitles[-1][1].endswith("50 km/h  48.11730, 11.51667")


def test_the_originals_keep_their_dates(mlvcd, originals):
    listed = json.loads(mlvcd(f"list {originals} --json")[1])["segments"]
    assert [item["start"] for item in listed] == [item["start"] for item in EXPECTED["segments"][:4]]


def test_the_originals_play(mlvcd, originals):
    assert mlvcd(f"export {originals} a.mp4")[0] == 0
    assert len(read_mp4("a.mp4")[0]) == 40


def test_the_originals_verify(mlvcd, originals):
    report = json.loads(mlvcd(f"verify {originals} --key {EXPECTED['key']} --json")[1])
    assert report["ok"]
    assert report["signed"] == 4


def test_the_zip_verifies_as_delivered(mlvcd):
    report = json.loads(mlvcd(f"verify {ORIGINALS} --key {EXPECTED['key']} --json")[1])
    findings = {Path(finding["path"]).name: finding["kind"] for finding in report["findings"]}
    assert report["ok"]
    assert findings == {"README.txt": "unsigned", "model-c48a2e6d.zip": "unsigned"}


def test_a_changed_date_in_the_originals_is_unproved(mlvcd, originals):
    (boot,) = json.loads((originals / "clocks.json").read_text())
    (originals / "clocks.json").write_text(json.dumps({boot: [1.79e9, "gps"]}))
    assert "(gps), is unproved; signed entries give 2027-01-08T14:36:38" in mlvcd(f"verify {originals}")[1]


def test_removing_the_last_segment_of_the_originals_is_detected(mlvcd, originals):
    for path in originals.glob("cam0/00000004.*"):
        path.unlink()
    assert "cam0/00000004.mlvc: missing" in mlvcd(f"verify {originals}")[1]


def test_a_new_export_of_the_store_verifies_and_keeps_its_event(mlvcd, store):
    assert mlvcd(f"export {store} copies --original")[0] == 0
    assert mlvcd(f"verify copies --key {EXPECTED['key']}")[0] == 0
    assert json.loads(mlvcd("list copies --json")[1])["events"][0].items() >= EXPECTED["events"][0].items()


def test_stored_attestations_still_hold():
    """This export of simulated footage has a signed event, clock setting and decoder, and no video."""
    report = verify_path(ROOT / "tests/data/attested-originals.zip")
    findings = [(finding.kind, Path(finding.path).name) for finding in report.findings]
    assert (report.signed, findings) == (1, [("unsigned", "README.txt"), ("partial", "mlvcd-export.json")])
