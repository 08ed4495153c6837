"""Recovery from damage through long-term references. Frame 4 is marked; 8, 16 and 24 are recovery frames."""

import random

import pytest

from mlvcd import Reader, Writer
from support.common import SIZE, find_record_offsets, flip_bits, is_same_picture

DROPS = (11, 12)


@pytest.fixture(scope="module")
def intact(tmp_path_factory, pictures):
    path = tmp_path_factory.mktemp("ltr") / "a.mlvc"
    with Writer(path, SIZE, gop=28, ltr_start=4, ltr_period=8) as writer:
        for number, picture in enumerate(pictures):
            writer.skip() if number in DROPS else writer.write(picture)
    with Reader(path) as reader:
        return path.read_bytes(), list(reader)


@pytest.fixture
def find_lost_frames(intact, tmp_path):
    def decode_content(content):
        """Return the numbers of the lost frames, after asserting that all decoded frames are unchanged."""
        (tmp_path / "a.mlvc").write_bytes(content)
        with Reader(tmp_path / "a.mlvc", strict=False) as reader:
            frames = list(reader)
        decoded = [frame for frame in frames if frame.kind not in ("lost", "dropped")]
        assert decoded
        assert all(is_same_picture(frame.picture, intact[1][frame.number].picture) for frame in decoded)
        return [frame.number for frame in frames if frame.kind == "lost"]

    return decode_content


@pytest.mark.parametrize(
    ("damaged", "expected"),
    [
        ([5], [5, 6, 7]),
        ([9], [9, 10, 13, 14, 15]),
        ([10, 13, 14], [10, 13, 14, 15]),
        ([17, 18], [*range(17, 24)]),
        ([16], [*range(16, 28)]),  # frame 16 is itself the long-term reference
        ([2], [n for n in range(2, 28) if n not in DROPS]),  # before the first mark
    ],
)
def test_decoding_resumes_at_the_next_recovery_frame_with_an_intact_reference(
    intact, find_lost_frames, damaged, expected
):
    content, offsets = intact[0], find_record_offsets(intact[0])
    for number in damaged:
        content = flip_bits(content, offsets[number] + 18)
    assert find_lost_frames(content) == expected


def test_a_damaged_drop_record_loses_no_other_frame(intact, find_lost_frames):
    assert find_lost_frames(flip_bits(intact[0], find_record_offsets(intact[0])[11] + 13)) == [11]


def test_damage_that_hides_how_many_frames_were_coded_waits_for_a_keyframe(intact, find_lost_frames):
    content, offsets = intact[0], find_record_offsets(intact[0])
    start, stop = offsets[10] + 20, offsets[13] + 20
    assert find_lost_frames(content[:start] + bytes(stop - start) + content[stop:]) == list(range(10, 28))


def test_random_damage_never_decodes_to_a_wrong_picture(intact, find_lost_frames):
    rng, content, offsets = random.Random(0), intact[0], find_record_offsets(intact[0])
    for _ in range(60):
        offset = rng.choice(offsets[1:27]) + rng.randrange(20)
        length = rng.choice([1, 1, 30, 400])
        assert find_lost_frames(
            content[:offset]
            + bytes(byte ^ rng.choice([1, 2, 4, 255]) for byte in content[offset : offset + length])
            + content[offset + length :]
        )
