"""The constant-frame-rate MP4 that `mlvcd decode` writes. The export tests cover chunked encoding."""

from dataclasses import replace
from datetime import UTC, datetime
from fractions import Fraction

import av
import pytest

from mlvcd.media.mp4 import write_mp4
from support.footage import LANDSCAPE, PORTRAIT, create_numbered_picture, read_mp4, read_picture_number


@pytest.mark.parametrize("fps", [Fraction(7), Fraction(24000, 1001)])
def test_frames_keep_their_order_and_exact_timestamps(tmp_path, fps):
    path = tmp_path / "a.mp4"
    write_mp4(
        path,
        [create_numbered_picture(number, LANDSCAPE) for number in range(12)],
        replace(LANDSCAPE, fps=fps),
        None,
    )
    assert [read_picture_number(rgb) for _, rgb in read_mp4(path)[0]] == list(range(12))
    with av.open(str(path)) as container:
        timestamps = [frame.pts * frame.time_base for frame in container.decode(video=0)]
    assert timestamps == [number / fps for number in range(12)]


def test_colour_tags_and_creation_time_are_written(tmp_path):
    path = tmp_path / "a.mp4"
    write_mp4(path, [create_numbered_picture(1, PORTRAIT)], PORTRAIT, datetime(2027, 1, 15, 8, tzinfo=UTC))
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert codec.color_range == 2  # full range
        assert codec.colorspace == codec.color_primaries == codec.color_trc == 1  # BT.709
        assert container.metadata["creation_time"] == "2027-01-15T08:00:00.000000Z"
