"""`Reader` and `Writer`."""

import re
from datetime import UTC, datetime
from fractions import Fraction

import numpy as np
import pytest

from mlvcd import FormatError, ModelError, Picture, Reader, UsageError, Writer
from mlvcd.codec.container import Muxer
from support.common import ROOT, SIZE, find_record_offsets, flip_bits, is_same_picture, read_records
from support.frame_matching import assert_matches_source


@pytest.fixture
def read_content(tmp_path):
    def read_content(content):
        (tmp_path / "a.mlvc").write_bytes(content)
        with Reader(tmp_path / "a.mlvc", strict=False) as reader:
            return list(reader), reader.damage

    return read_content


def test_frames_round_trip_with_their_kinds_and_times(tmp_path, pictures):
    start = datetime(2027, 3, 4, 5, 6, 7, tzinfo=UTC)
    with Writer(tmp_path / "a.mlvc", SIZE, Fraction(25), ltr_start=1, ltr_period=4, start=start) as writer:
        writer.write(pictures[0])
        writer.write(tuple(pictures[1]))
        writer.skip(2)
        writer.write(pictures[4])
        writer.write(pictures[5], keyframe=True)
    with Reader(str(tmp_path / "a.mlvc")) as reader:
        frames = list(reader)
        assert reader.size == SIZE
        assert reader.fps == 25
        assert reader.start == start
        assert len(list(reader)) == 6
    assert [f.kind for f in frames] == ["key", "predicted", "dropped", "dropped", "recovery", "key"]
    assert [f.seconds for f in frames] == pytest.approx([0, 0.04, 0.08, 0.12, 0.16, 0.2])
    assert is_same_picture(frames[3].picture, frames[1].picture)
    for index in (0, 1, 4, 5):
        assert_matches_source(frames[index].picture, pictures, index, 32)
    with pytest.raises(ValueError, match="read-only"):
        frames[1].picture.y[0, 0] = 0


@pytest.mark.parametrize(
    ("full_range", "bt709", "yuv"),
    [(False, False, (93, 103, 191)), (False, True, (83, 110, 191)), (True, False, (90, 100, 200))],
)
def test_rgb_goes_through_the_files_matrix_and_range(tmp_path, full_range, bt709, yuv):
    red = np.full((64, 66, 3), (190, 48, 40), np.uint8)
    with Writer(tmp_path / "a.mlvc", (66, 64), q=50, full_range=full_range, bt709=bt709) as writer:
        writer.write(red)
    with Reader(tmp_path / "a.mlvc") as reader:
        (frame,) = reader
    assert [plane.mean() for plane in frame.picture] == pytest.approx(yuv, abs=1.5)
    assert frame.rgb().shape == red.shape
    assert np.abs(frame.rgb() - red.astype(int)).mean() < 2


@pytest.mark.parametrize(
    "image",
    [np.zeros((72, 128, 3)), np.zeros((128, 72, 3), np.uint8), Picture.filled(SIZE._replace(width=64), 0)],
)
def test_an_invalid_array_is_rejected_and_leaves_no_file(tmp_path, image):
    with pytest.raises(UsageError, match="must be uint8"), Writer(tmp_path / "a.mlvc", SIZE) as writer:
        writer.write(image)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"size": (65, 64)},
        {"size": (4096, 2160)},
        {"fps": 0},
        {"fps": float("nan")},
        {"q": 64},
        {"q": 30.5},
        {"q": 1, "bitrate": 10_000},
        {"bitrate": 0},
        {"gop": -1},
        {"model": "none"},
        {"backend": "none"},
    ],
    ids=str,
)
def test_invalid_options_are_rejected(tmp_path, options):
    with pytest.raises(UsageError):
        Writer(tmp_path / "a.mlvc", **{"size": SIZE, **options})
    assert not list(tmp_path.iterdir())


def test_the_file_is_replaced_atomically_on_close(tmp_path, pictures):
    path = tmp_path / "a.mlvc"
    path.write_bytes(b"earlier")
    path.chmod(0o600)
    writer = Writer(path, SIZE)
    with pytest.raises(UsageError, match="must begin with a picture"):
        writer.skip()
    writer.write(pictures[0])
    assert path.read_bytes() == b"earlier"
    writer.close()
    assert len(read_records(path)) == 1
    assert list(tmp_path.iterdir()) == [path]
    assert path.stat().st_mode & 0o777 == 0o600


def test_decoding_resumes_at_the_next_keyframe_and_preserves_frame_numbers(read_content, recorded):
    intact, _ = read_content(recorded)
    frames, (damage,) = read_content(flip_bits(recorded, find_record_offsets(recorded)[13] + 20))
    assert damage.frame == 13
    assert damage.frames == 1
    assert [f.number for f in frames] == list(range(30))
    assert [f.number for f in frames if f.kind == "lost"] == list(range(13, 20))
    for frame in frames:
        assert is_same_picture(frame.picture, intact[12 if frame.kind == "lost" else frame.number].picture)


def test_frames_before_the_first_intact_keyframe_are_black(read_content, recorded):
    frames, _ = read_content(flip_bits(recorded, 100))
    assert [f.kind for f in frames[:11]] == ["lost"] * 10 + ["key"]
    assert is_same_picture(frames[0].picture, Picture.filled(SIZE, 16))


def test_bytes_between_records_lose_no_frame(read_content, recorded):
    offset = find_record_offsets(recorded)[5]
    frames, damage = read_content(recorded[:offset] + b"junk" * 50 + recorded[offset:])
    assert len(damage) == 1
    assert len(frames) == 30
    assert {f.kind for f in frames} == {"key", "predicted"}


def test_by_default_damage_is_raised_after_the_last_frame(tmp_path, recorded):
    (tmp_path / "a.mlvc").write_bytes(recorded[:-1])
    frames = []
    with (
        Reader(tmp_path / "a.mlvc") as reader,
        pytest.raises(FormatError, match="the file is cut at frame 29"),
    ):
        frames.extend(reader)
    assert len(frames) == 29


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([0, 0, 1], "no keyframe"), ([1, 4, 0, 1], "no long-term"), ([1, 1, 0, 1], "payload")],
)
def test_undecodable_records_with_valid_checksums_are_damage(read_content, recorded, flags, cause):
    offsets, muxer = find_record_offsets(recorded), Muxer(recorded[:64])
    key = recorded[offsets[0] + 16 : offsets[1]]
    payloads = [key[:-1] if (cause, n) == ("payload", 1) else key for n in range(len(flags))]
    content = recorded[:64] + b"".join(
        muxer.pack_frame(48, *each) for each in zip(flags, payloads, strict=True)
    )
    frames, (damage,) = read_content(content)
    assert cause in damage.cause
    assert [f.kind for f in frames[-3:]] == ["lost", "lost", "key"]


def test_a_few_bytes_cannot_expand_to_millions_of_frames(read_content, recorded):
    muxer, content = Muxer(recorded[:64]), recorded
    for muxer.count in range(1_000_000, 8_000_000, 1_000_000):
        content += muxer.pack_drops(1)
    frames, _ = read_content(content)
    assert len(frames) == 30 + 1800 + 7
    assert frames[-1].number == 7_000_000


def test_another_models_file_is_refused_by_its_id(read_content, recorded):
    with pytest.raises(ModelError, match="recorded with model 04030201, not dash"):
        read_content(recorded[:52] + bytes([1, 2, 3, 4]) + recorded[56:])


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL):
        exec(example, {})
    assert "key (360, 640) (360, 640, 3)" in capsys.readouterr().out
