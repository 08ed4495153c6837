"""`mlvcd export`, on the store that `record_trips` creates. Local time is an hour ahead of UTC."""

import json
import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest

from mlvcd import Reader
from mlvcd.inference.cpu import CpuEngine
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.units.formatting import format_utc
from support.common import NON_LINUX_COMMAND, ROOT, find_record_offsets, flip_bits
from support.footage import GOP_LENGTH, T0, read_mp4, read_picture_number
from support.simulated import DEVICE_KEY, SimulatedRecorder

pytestmark = pytest.mark.usefixtures("zone")

FIRST_TRIP_NUMBERS = [24 if number in (25, 26) else number for number in range(60)]
# Each dated frame of the front camera: its seconds from T0, and its picture number.
FRONT_FRAMES = [(n / 10, picture) for n, picture in enumerate(FIRST_TRIP_NUMBERS)]
for seconds, first, count, fps in (16, 100, 20, 10), (100, 300, 20, 10), (102, 400, 4, 2):
    FRONT_FRAMES += [(seconds + n / fps, first + n) for n in range(count)]


@pytest.fixture
def export(mlvcd, card):
    def run_export(flags, expected_status=0, store="card"):
        status, output, error = mlvcd(f"export {store} a.mp4 --json {flags}")
        assert status == expected_status, error
        frames, subtitles = read_mp4("a.mp4")
        return json.loads(output), frames, subtitles

    return run_export


def read_numbers(frames):
    return [read_picture_number(rgb) for _, rgb in frames]


def test_random_time_ranges_are_frame_accurate(export):
    rng = random.Random(0)
    for _ in range(12):
        first, last = sorted(rng.sample(range(len(FRONT_FRAMES)), 2))
        start, stop = (FRONT_FRAMES[n][0] - rng.choice([0, 0.04]) for n in (first, last))
        fields, frames, _ = export(f"--from {format_utc(T0 + start)} --to {format_utc(T0 + stop)}")
        assert read_numbers(frames) == [picture for _, picture in FRONT_FRAMES[first:last]]
        assert fields["frames"] == last - first
        assert fields["start"] == format_utc(T0 + FRONT_FRAMES[first][0])


def test_one_file_spans_gaps_reboots_and_changes_of_size_rate_and_colours(export, mlvcd):
    fields, frames, subtitles = export("")
    assert read_numbers(frames) == [picture for _, picture in FRONT_FRAMES] + list(range(500, 520))
    assert [seconds for seconds, _ in frames] == [n / 10 for n in range(100)] + [10, 10.5, 11, 11.5] + [
        round(12 + n / 10, 3) for n in range(20)
    ]
    assert fields["gaps"] == [
        {"at": 6, "start": format_utc(T0 + 6), "seconds": pytest.approx(10), "reboot": False},
        {"at": 8, "start": format_utc(T0 + 18), "seconds": pytest.approx(82), "reboot": True},
        {"at": 12, "start": format_utc(T0 + 104), "seconds": None, "reboot": True},
    ]
    for _, rgb in frames:
        assert np.abs(rgb[70, 80] - np.array([255, 0, 0])).max() < 12
    assert frames[85][1][:, :38].max() < 8  # the bar beside the portrait picture
    assert subtitles[5:7] == [(5, "2027-01-15 09:00:05 +0100"), (6, "2027-01-15 09:00:16 +0100")]
    assert subtitles[-1] == (13, "date unknown, 0:00:11 after boot")
    text = mlvcd("export card a.mp4")[1]
    assert "a gap of 82.00 s from 2027-01-15 09:00:18 +0100, over a reboot, is cut out at 8.00 s" in text
    assert "for rear, give --camera" in text


def test_mp4_is_faststart_h264_high_with_colour_tags(export):
    _, frames, _ = export("--segments 6")
    content = Path("a.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open("a.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.profile) == ("h264", "High")
        assert (codec.color_range, codec.colorspace) == (2, 1)
        assert container.duration == 2_000_000
        assert container.metadata["creation_time"] == "2027-01-15T08:01:40.000000Z"
    assert np.abs(frames[5][1][70, 40] - np.array([255, 0, 0])).max() < 12


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--event 1", FIRST_TRIP_NUMBERS[20:40]),
        ("--from 9:00:01.5 --to +0.3s", [15, 16, 17]),
        ("--from end-1s", [402, 403]),
        ("--to 9:00:00.2", [0, 1]),
        ("--from 9:00:17.8 --camera rear", [218, 219]),
        ("--segments 7-8", [*range(400, 404), *range(500, 520)]),
    ],
)
def test_selection_flags_select_the_expected_frames(export, flags, expected):
    assert read_numbers(export(flags)[1]) == expected


def test_a_negative_relative_time_is_not_parsed_as_a_flag(export, monkeypatch):
    monkeypatch.setattr("time.time", lambda: T0 + 301)
    assert read_numbers(export("--from -5m --to -299.8s")[1]) == [10, 11]


def test_subtitles_omit_speed_and_position_by_default(export):
    assert [text for _, text in export("--segments 2")[2]] == [f"2027-01-15 09:00:0{s} +0100" for s in (2, 3)]
    assert b"48.00" not in Path("a.mp4").read_bytes()
    assert export("--segments 2 --gps")[2][1] == (
        1,
        "2027-01-15 09:00:03 +0100\n47 km/h  48.00300, -11.50000",
    )
    assert "km/h" not in export("--segments 3-4 --gps")[2][-1][1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--speed", "47 km/h"), ("--mph", "29 mph"), ("--mph --gps", "29 mph  48.00300, -11.50000")],
)
def test_speed_flags_omit_the_position_without_gps(export, flags, expected):
    assert export(f"--segments 2 {flags}")[2][1][1] == f"2027-01-15 09:00:03 +0100\n{expected}"


def test_burn_draws_the_time_and_omits_subtitles(export):
    _, frames, subtitles = export("--segments 1 --burn")
    strips = [rgb[-12:, :120].astype(int) for _, rgb in frames]
    assert subtitles == []
    assert read_numbers(frames) == list(range(20))
    assert strips[0][..., 1].max() > 150
    assert [n for n in range(1, 20) if np.abs(strips[n] - strips[n - 1]).max() > 80] == [10]


def test_only_the_frames_from_the_keyframe_on_are_read_and_decoded(export, monkeypatch):
    decoded, offsets, decode, read = [], [], CpuEngine.decode, DatedSegmentReader.read
    monkeypatch.setattr(CpuEngine, "decode", lambda *a: decoded.append(decode(*a)))
    monkeypatch.setattr(
        DatedSegmentReader, "read", lambda *a: offsets.append((a[0].path.stem, a[1])) or read(*a)
    )
    assert read_numbers(export("--from 9:00:01.8 --to +0.2s")[1]) == [18, 19]
    assert len(decoded) == 20 - 2 * GOP_LENGTH
    nearest = find_record_offsets(Path("card/front/00000001.mlvc").read_bytes())[2 * GOP_LENGTH - 5]
    assert min(offset for name, offset in offsets if name == "00000001" and offset) >= nearest


def test_damage_freezes_the_picture_and_is_reported(export, card):
    path = card / "front/00000001.mlvc"
    path.write_bytes(flip_bits(content := path.read_bytes(), find_record_offsets(content)[10] + 20))
    fields, frames, _ = export("--segments 1", expected_status=1)
    assert read_numbers(frames) == [*range(10), *[9] * 6, *range(16, 20)]
    assert "damaged data at frame 10" in fields["damage"][0]
    assert export("--from 9:00:01.6 --to +1s")[0]["damage"] == []


@pytest.mark.parametrize("tail", [b"", bytes(4096)])
def test_a_torn_segment_is_exported_up_to_the_damage(export, card, tail):
    path = card / "front/00000008.mlvc"
    path.write_bytes((content := path.read_bytes())[: find_record_offsets(content)[18] + 9] + tail)
    (card / "front/00000009.mlvc").touch()
    assert read_numbers(export("--segments 8-9")[1]) == list(range(500, 518))


def test_a_card_without_its_marker_ledger_or_journals_still_exports(export, card):
    (card / "mlvcd-store.json").write_text("{torn")
    shutil.rmtree(card / "ledger.d")
    for journal in card.glob("*/*.journal"):
        journal.unlink()
    assert len(export("")[1]) == len(FRONT_FRAMES) + 20


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (
            "a.mp4 --from 9:00:07 --to +5s",
            1,
            "it has some from 2027-01-15 09:00:00 +0100 to 2027-01-15 09:01:44 +0100",
        ),
        ("a.mp4 --from 9:00:00.01 --to +0.01s", 1, "contains no frame"),
        ("a.mp4 --from soon", 2, "not a time such as"),
        ("a.mp4 --event 9", 2, "there is no event 9"),
        ("a.mp4 --event 1 --from 9:00", 2, "only one of"),
        ("a.mp4 --segments 50", 1, "with those numbers"),
        ("a.mp4 --camera side", 1, "not from side, but from front, rear"),
        ("a.mp4 --backend gpu", 2, "no back end"),
        ("a.gpx --segments 4", 1, "no positions"),
        ("nowhere/a.mp4", 1, "nowhere/a.mp4: No such file"),
        ("card --original", 2, "a new or empty directory"),
    ],
)
def test_an_invalid_selection_prints_one_error_line_and_leaves_no_file(mlvcd, card, flags, status, cause):
    before = set(Path().rglob("*"))
    result, output, error = mlvcd(f"export card {flags}")
    assert result == status, error
    assert output == ""
    assert error.count("\n") == 1
    assert cause in error
    assert set(Path().rglob("*")) == before


def test_a_note_names_undated_segments_in_the_time_range(export):
    assert "--segments 8-8" in export("--from 9:01:43")[0]["notes"][0]


def test_gpx_contains_the_fixes_in_the_time_range(mlvcd, card):
    assert mlvcd("export card a.gpx --from 9:00:01 --to 9:00:04")[1] == "a.gpx: 3 points\n"
    points = ElementTree.parse("a.gpx").findall("{http://www.topografix.com/GPX/1/1}trk/{*}trkseg/{*}trkpt")
    assert [(p.get("lat"), p.findtext("{*}time"), p.findtext(".//{*}speed")) for p in points] == [
        (f"48.00{n}0000", f"2027-01-15T08:00:0{n}.000Z", f"1{n}.00") for n in (1, 2, 3)
    ]


@pytest.mark.parametrize("name", ["copies", "copies.zip", "empty"])
def test_originals_verify_play_and_keep_their_dates_without_the_card(mlvcd, export, card, name):
    Path("empty").mkdir()
    assert mlvcd(f"export card {name} --original --from 9:00:03 --to 9:00:17")[0] == 0
    directory = Path(name).with_suffix("")
    if name.endswith(".zip"):
        with zipfile.ZipFile(name) as archive:
            archive.extractall(directory)
    copies = sorted(path.relative_to(directory) for path in directory.glob("*/*"))
    assert [int(path.stem) for path in copies] == [2, 2, 3, 3, 4, 4, 5, 5]
    (package,) = card.glob("model-*.zip")
    assert all((directory / p).read_bytes() == (card / p).read_bytes() for p in [*copies, package.name])
    shutil.rmtree(card)
    note = (directory / "README.txt").read_text()
    assert DEVICE_KEY.public_key in note
    assert f"00000002.mlvc  {format_utc(T0 + 2)}  " in note
    assert mlvcd(f"verify {directory} --key {DEVICE_KEY.public_key}")[0] == 0
    assert read_numbers(export("--from 9:00:03 --to +0.2s", store=directory)[1]) == [30, 31]
    with Reader(directory / "front/00000002.mlvc") as reader:
        assert reader.start.timestamp() == T0 + 2


@pytest.mark.parametrize(
    "line", ["list card", "verify card", "export card a.mp4 --burn --gps", "export card b --original"]
)
def test_commands_run_without_linux_only_modules(mlvcd, card, line):
    result = subprocess.run([*NON_LINUX_COMMAND, *line.split()], capture_output=True, text=True)
    assert result.stderr == ""
    assert result.returncode == 0


def test_export_is_identical_without_compiled_extensions(mlvcd, card, tmp_path):
    shutil.copytree(ROOT / "daemon/mlvcd", tmp_path / "mlvcd", ignore=shutil.ignore_patterns("*.so"))
    check = "from mlvcd import cli, codec; assert not codec.is_compiled(); cli.main()"
    subprocess.run([sys.executable, "-c", check, "export", "card", "b.mp4", "--segments=1"], check=True)
    mlvcd("export card a.mp4 --segments=1")
    assert Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes()


def test_a_label_is_listed_as_one_line_without_control_characters(mlvcd):
    session = SimulatedRecorder(Path("store")).record(1)
    session.lock(label="a\x1b[2J\nevent 9\u202e caf\u00e9")
    session.stop()
    assert mlvcd("list store")[1].splitlines()[1].endswith("  a\\x1b[2J\\nevent 9\\u202e caf\u00e9")
