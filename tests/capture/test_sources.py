"""Video files, the demo scene and the frame grid."""

import random
from contextlib import closing
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import pytest

from mlvcd.capture.demo import DemoScene
from mlvcd.capture.frame_grid import FrameGrid
from mlvcd.capture.source import CaptureOptions
from mlvcd.capture.video_file import VideoFile
from mlvcd.errors import CaptureError
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.units.size import Size
from support.common import SIZE, copy_picture, is_same_picture, render_demo_pictures, write_video


def read_file(path, count=None, **options):
    """Return the format, each frame's grid index, and the pictures."""
    with closing(VideoFile(path, CaptureOptions(**options))) as source:
        grid = FrameGrid(source.video.fps)
        frames = [
            (grid.assign_index(c.timestamp), copy_picture(c.get_picture()))
            for c in islice(source.read_frames(), count)
        ]
        source.check_integrity()
    return source.video, *map(list, zip(*frames, strict=True))


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.h264", "libx264", "yuv420p"),
        ("a.mkv", "ffv1", "yuv444p10le"),
        ("a.mov", "png", "rgb24"),
        ("a.y4m", "wrapped_avframe", "yuv420p"),
        ("12:30 \u00e9 %d.mp4", "libx264", "yuv420p"),
    ],
)
def test_common_formats_yield_every_frame_at_its_index(
    tmp_path, monkeypatch, pictures, name, codec, pixel_format
):
    monkeypatch.chdir(tmp_path)
    video, indices, decoded = read_file(
        write_video(tmp_path / name, pictures, codec, pixel_format).relative_to(tmp_path)
    )
    assert video.size == SIZE
    assert not video.full_range
    assert indices == list(range(30))
    for index, picture in enumerate(decoded):
        scores = [compute_psnr(picture, source) for source in pictures]
        assert scores[index] > 28
        assert np.argmax(scores) == index


@pytest.mark.parametrize(
    ("tags", "full_range", "bt709"),
    [({}, False, False), ({"color_range": 2}, True, False), ({"colorspace": 1}, False, True)],
)
def test_color_tags_and_pixels_are_preserved(tmp_path, pictures, tags, full_range, bt709):
    def configure(stream):
        for name, value in tags.items():
            setattr(stream.cctx, name, value)

    video, _, decoded = read_file(write_video(tmp_path / "a.mkv", pictures[:1], configure=configure))
    assert video.full_range == full_range
    assert video.bt709 == bt709
    assert is_same_picture(decoded[0], pictures[0])


def test_rotation_tag_is_applied(tmp_path, pictures):
    path = write_video(tmp_path / "a.mkv", pictures[:1], configure=lambda s: s.set_display_rotation(-90))
    assert is_same_picture(read_file(path)[2][0], [plane[::-1].T for plane in pictures[0]])
    assert is_same_picture(read_file(path, rotation=270)[2][0], pictures[0])


def test_anamorphic_video_is_scaled_to_square_pixels(tmp_path, pictures):
    def configure(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    path = write_video(tmp_path / "a.mp4", pictures[:2], "libx264", configure=configure)
    assert read_file(path)[0].size == (192, 72)


def test_odd_dimensions_are_cropped(tmp_path):
    luma = np.random.default_rng(0).integers(0, 256, (67, 71), np.uint8)
    (tmp_path / "a.y4m").write_bytes(
        b"YUV4MPEG2 W71 H67 F30:1\nFRAME\n" + luma.tobytes() + bytes(2 * 34 * 36)
    )
    assert np.array_equal(read_file(tmp_path / "a.y4m")[2][0].y, luma[:66, :70])


def test_unsupported_size_requires_a_target_size(tmp_path):
    path = write_video(tmp_path / "a.mkv", render_demo_pictures((48, 48), 1))
    with pytest.raises(CaptureError, match=r"48x48 is outside .* set a size"):
        read_file(path)
    assert read_file(path, size=Size(64, 64))[2][0].size == (64, 64)


def test_midstream_size_change_is_scaled(tmp_path, pictures):
    parts = [
        write_video(tmp_path / "a.ts", p, "libx264").read_bytes()
        for p in (pictures, render_demo_pictures((256, 144), 5))
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))  # its timestamps also go back
    with closing(VideoFile(tmp_path / "a.ts", CaptureOptions())) as source:
        frames = [
            (round(capture.timestamp * 30), capture.get_picture().size) for capture in source.read_frames()
        ]
    assert frames == [(index, SIZE) for index in range(35)]


def test_timestamps_preserve_pauses_and_continue_across_a_loop(tmp_path, pictures):
    path = write_video(tmp_path / "a.mkv", pictures[:5], timestamps=[0, 1, 2, 9, 10])
    assert read_file(path, 8, loop=True)[1] == [0, 1, 2, 9, 10, 11, 12, 13]


def test_truncated_file_yields_its_frames_and_then_raises(tmp_path, pictures):
    path = write_video(tmp_path / "a.mp4", pictures, "mpeg4", movflags="faststart")
    with av.open(str(path)) as container:
        offset = [packet.pos for packet in container.demux()][20]
    path.write_bytes(path.read_bytes()[:offset])
    assert len(list(VideoFile(path, CaptureOptions()).read_frames())) == 20
    with pytest.raises(CaptureError, match="the file is truncated"):
        read_file(path)


def test_demo_scene_has_motion_and_is_deterministic():
    scene = DemoScene(CaptureOptions())
    first, later = copy_picture(scene.render_picture(1)), copy_picture(scene.render_picture(2))
    assert first.size == (640, 360)
    assert compute_psnr(first, later) < 30
    assert is_same_picture(scene.render_picture(1), first)


def test_jitter_creates_no_gaps():
    generator, grid = random.Random(0), FrameGrid(Fraction(30))
    assert [grid.assign_index((n + generator.uniform(-0.35, 0.35)) / 30) for n in range(5000)] == list(
        range(5000)
    )


@pytest.mark.parametrize("true_fps", [7, 22, 29.97, 30.006, 60, 100])
def test_grid_tracks_time_at_any_source_rate(true_fps):
    grid = FrameGrid(Fraction(30))
    times = np.arange(20_000) / true_fps
    assigned = [
        (index, seconds) for seconds in times if (index := grid.assign_index(500 + seconds)) is not None
    ]
    assert all(abs(index - 30 * seconds) <= 0.7501 for index, seconds in assigned)
    assert len(assigned) == pytest.approx(min(20_000, 30 * times[-1]), abs=2)
