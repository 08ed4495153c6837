"""Timing, orientation, colour conversion and truncation of video files."""

import threading
import time
from contextlib import closing
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest

from mlvcd import Reader
from mlvcd.capture.camera import Camera
from mlvcd.capture.frame_grid import FrameGrid
from mlvcd.capture.source import CaptureOptions
from mlvcd.capture.video_file import VideoFile
from mlvcd.errors import CaptureError
from mlvcd.media.convert import FrameConverter, to_rgb
from mlvcd.media.picture import VideoFormat
from mlvcd.units.size import Size
from support.common import SIZE, copy_picture, is_same_picture, read_records, write_video
from support.doubles import FakeDriver

PQ, HLG, BT2020 = 16, 18, 9
SMALL_SIZE = Size(64, 64)


def write_timed_video(path, milliseconds, declared_fps, codec="libx264", last_duration=None):
    """Frame `index` is a flat picture of luma 16 + 2 * index."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, declared_fps)
        stream.cctx.width, stream.cctx.height = SMALL_SIZE
        stream.cctx.pix_fmt, stream.time_base = "yuv420p", Fraction(1, 1000)
        packets = []
        for index in range(len(milliseconds)):
            planes = np.full((96, 64), 128, np.uint8)
            planes[:64] = 16 + 2 * index
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.pts = index
            packets += stream.encode(frame)
        for index, packet in enumerate(packets + stream.encode()):
            is_last = packet.pts == len(milliseconds) - 1
            packet.duration = (is_last and last_duration) or round(1000 / declared_fps)
            packet.pts, packet.dts, packet.time_base = milliseconds[packet.pts], index - 999, stream.time_base
            container.mux(packet)
    return path


def read_file(path, **options):
    """Return the format, the pictures that have a slot, and the duration in seconds."""
    with closing(VideoFile(path, CaptureOptions(**options))) as source:
        grid = FrameGrid(source.video.fps)
        kept = [
            copy_picture(c.get_picture())
            for c in source.read_frames()
            if grid.assign_index(c.timestamp) is not None
        ]
        source.check_integrity()
        return source.video, kept, source.end_seconds


TIMED_FILES = {
    "repeated": ([round(index // 2 * 2000 / 15) for index in range(60)], 15, 4),
    "bursty": ([index // 3 * 200 + index % 3 // 2 for index in range(60)], 5, 4),
    "outlier": ([500_000 if index == 20 else round(index * 1000 / 15) for index in range(60)], 15, 4),
    "10 then 30 fps": ([*range(0, 4000, 100), *(4000 + round(n * 100 / 3) for n in range(60))], 10, 6),
    "30 then 10 fps": ([*(round(n * 100 / 3) for n in range(60)), *range(2000, 6000, 100)], 10, 6),
}


@pytest.mark.parametrize("codec", ["libx264", "ffv1"])
@pytest.mark.parametrize("name", TIMED_FILES)
def test_file_keeps_its_pictures_and_its_length(tmp_path, name, codec):
    milliseconds, declared_fps, expected_seconds = TIMED_FILES[name]
    path = write_timed_video(tmp_path / "a.mkv", milliseconds, declared_fps, codec)
    _, kept, seconds = read_file(path)
    assert [picture.y.mean() for picture in kept] == pytest.approx(
        range(16, 16 + 2 * len(milliseconds), 2), abs=1
    )
    assert seconds == pytest.approx(expected_seconds, abs=0.14)


@pytest.mark.parametrize("flags", ["", "--fps 30"])
def test_encode_keeps_every_picture_of_two_rates(mlvcd, flags):
    write_timed_video("a.mkv", [*range(0, 1000, 100), *(1000 + round(n * 100 / 3) for n in range(15))], 10)
    assert mlvcd(f"encode a.mkv a.mlvc {flags}")[0] == 0
    coded = [record.number for record in read_records("a.mlvc") if not record.is_dropped]
    assert coded == [*range(0, 30, 3), *range(30, 45)]


def test_encode_keeps_the_duration_of_the_last_frame(mlvcd):
    write_timed_video("a.mkv", [0, 100, 200], 10, "ffv1", last_duration=1800)
    mlvcd("encode a.mkv a.mlvc")
    with Reader("a.mlvc") as reader:
        assert len(list(reader)) / reader.fps == 2


def test_bursty_frames_are_streamed_at_even_intervals(tmp_path):
    path = write_timed_video(tmp_path / "a.mkv", [index // 3 * 30 + index % 3 for index in range(30)], 10)
    with closing(VideoFile(path, CaptureOptions())) as source:
        times = [capture.timestamp for capture in source.stream_frames(threading.Event())]
    assert np.diff(times) == pytest.approx([0.01] * 29, abs=1e-6)


def test_camera_with_arrival_timestamps_loses_no_frame():
    start, lumas = time.monotonic() - 0.5, range(20, 32)
    frames = [
        {
            "planes": [bytes([luma]) * (128 * 72) + bytes([128]) * (128 * 36)],
            "seconds": start + index // 3 * 0.1 + index % 3 * 0.0003,
        }
        for index, luma in enumerate(lumas)
    ]
    driver, grid = FakeDriver({"NV12": (128, 72, 30, [128])}, frames), FrameGrid(Fraction(30))
    with (
        closing(Camera(Path("/dev/fake"), CaptureOptions(), lambda path: driver)) as camera,
        closing(camera.stream_frames(threading.Event())) as captures,
    ):
        assigned = [
            (grid.assign_index(c.timestamp), c.get_picture().y[0, 0]) for c in islice(captures, len(lumas))
        ]
    assert [luma for slot, luma in assigned if slot is not None] == list(lumas)


@pytest.mark.parametrize(
    ("name", "codec", "options", "fps", "expected_seconds"),
    [
        ("a.hevc", "libx265", "vui-timing-info=0", 20, 0.5),
        ("a.hevc", "libx265", "vui-timing-info=0", 50, 0.2),
        ("a.hevc", "libx265", "vui-timing-info=1", 50, 1 / 3),
        ("a.mjpeg", "mjpeg", None, 50, 0.2),
    ],
)
def test_fps_option_sets_the_rate_of_an_untimed_stream(
    tmp_path, pictures, name, codec, options, fps, expected_seconds
):
    def configure(stream):
        if options:
            stream.cctx.options = {"x265-params": f"log-level=none:pools=none:{options}"}

    pixel_format = "yuv420p" if options else "yuvj420p"
    path = write_video(tmp_path / name, pictures[:10], codec, pixel_format, configure=configure)
    _, kept, seconds = read_file(path, fps=Fraction(fps))
    assert len(kept) == 10
    assert seconds == pytest.approx(expected_seconds)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True)])
def test_display_matrix_is_applied(tmp_path, pictures, degrees, hflip, vflip):
    def configure(stream):
        stream.set_display_rotation(degrees, hflip=hflip, vflip=vflip)

    path = write_video(tmp_path / "a.mkv", pictures[:1], "ffv1", configure=configure)
    expected = [np.rot90(plane, degrees // 90)[:: 1 - 2 * vflip, :: 1 - 2 * hflip] for plane in pictures[0]]
    assert is_same_picture(read_file(path)[1][0], expected)
    assert is_same_picture(read_file(path, rotation=90)[1][0], [np.rot90(plane, -1) for plane in expected])


def encode_hdr_frame(linear_bt709, transfer):
    """A flat frame by ITU-R BT.2100, BT.2087 and BT.2408. Linear light of 1 is reference white."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits, weights = 203 * np.dot(to_bt2020, linear_bt709), [0.2627, 0.6780, 0.0593]
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    elif transfer == HLG:
        scene = nits / 1000 * np.dot(weights, nits / 1000) ** (-0.2 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    else:
        signal = (nits / 203) ** (1 / 2.4)
    luma = np.dot(weights, signal)
    codes = 64 + 876 * luma, 512 + 896 * (signal[2] - luma) / 1.8814, 512 + 896 * (signal[0] - luma) / 1.4746
    frame = av.VideoFrame(*SMALL_SIZE, "yuv420p10le")
    for plane, code in zip(frame.planes, codes, strict=True):
        np.frombuffer(plane, "<u2")[:] = round(code)
    frame.color_trc, frame.color_primaries, frame.colorspace, frame.color_range = transfer, BT2020, BT2020, 1
    return frame


def convert_to_rgb(frame, full_range=False):
    video = VideoFormat(SMALL_SIZE, Fraction(30), full_range, bt709=True)
    return to_rgb(FrameConverter(video).to_picture(frame), video)[32, 32].tolist()


@pytest.mark.parametrize("transfer", [PQ, HLG, 1])
@pytest.mark.parametrize("rgb", [(180, 60, 60), (60, 180, 70), (50, 60, 180), (180, 140, 110), (30, 30, 30)])
def test_hdr_and_wide_gamut_colors_map_to_their_sdr_values(transfer, rgb):
    assert convert_to_rgb(encode_hdr_frame((np.array(rgb) / 255) ** 2.4, transfer)) == pytest.approx(
        rgb, abs=3
    )


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_highlights_stay_distinct(transfer):
    levels = [
        convert_to_rgb(encode_hdr_frame([nits / 203] * 3, transfer))[0] for nits in (100, 203, 400, 950)
    ]
    assert min(np.diff([*levels, 255])) >= 4


def test_hdr_file_is_recorded_as_bt709(tmp_path):
    frame = encode_hdr_frame((np.array([180, 60, 60]) / 255) ** 2.4, HLG)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 30)
        for name in ("width", "height", "color_trc", "color_primaries", "colorspace", "color_range"):
            setattr(stream.cctx, name, getattr(frame, name))
        stream.cctx.pix_fmt = frame.format.name
        container.mux(stream.encode(frame) + stream.encode())
    video, (picture,), _ = read_file(tmp_path / "a.mkv")
    assert video.bt709
    assert to_rgb(picture, video)[0, 0].tolist() == pytest.approx([180, 60, 60], abs=3)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("rgb", [(0, 0, 0), (255, 255, 255), (255, 0, 0), (40, 120, 200)])
def test_limited_range_rgb_is_expanded(rgb, full_range):
    limited = np.full((64, 64, 3), np.rint(16 + np.array(rgb[::-1]) * 219 / 255), np.uint8)
    frame = av.VideoFrame.from_ndarray(limited, "bgr24")
    frame.color_range = 1
    assert convert_to_rgb(frame, full_range) == pytest.approx(rgb, abs=2)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mkv", "ffv1"),
        ("a.avi", "mjpeg"),
        ("a.flv", "flv"),
        ("a.ts", "mpeg2video"),
        ("a.y4m", "wrapped_avframe"),
    ],
)
@pytest.mark.parametrize("ratio", [0.6, 0.98])
def test_truncated_file_is_reported(tmp_path, pictures, name, codec, ratio):
    path = write_video(tmp_path / name, pictures, codec, "yuvj420p" if codec == "mjpeg" else "yuv420p")
    assert len(read_file(path)[1]) == 30
    path.write_bytes(path.read_bytes()[: int(ratio * path.stat().st_size) | 1])
    with pytest.raises(CaptureError, match="the file is truncated"):
        read_file(path)


def test_encode_keeps_the_frames_of_a_truncated_mkv_and_fails(mlvcd):
    with av.open("clip.mkv") as container:
        offset = [packet.pos for packet in container.demux()][18]
    Path("cut.mkv").write_bytes(Path("clip.mkv").read_bytes()[:offset])
    status, _, error = mlvcd("encode cut.mkv a.mlvc")
    assert status == 1
    assert "the file is truncated" in error
    assert len(read_records("a.mlvc")) == 18


def test_mkv_of_unknown_size_is_not_truncated(tmp_path, pictures):
    assert len(read_file(write_video(tmp_path / "a.mkv", pictures, live="1"))[1]) == 30


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4"])
def test_metadata_that_is_not_utf8_is_ignored(tmp_path, pictures, name):
    def configure(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "cafe-title"

    path = write_video(tmp_path / name, pictures[:3], "mpeg4", configure=configure)
    content = path.read_bytes()
    assert b"cafe-title" in content
    path.write_bytes(content.replace(b"cafe-title", b"caf\xe9-titl\xff"))
    with closing(VideoFile(path, CaptureOptions())) as source:
        assert source.creation_time is None
        assert source.video.size == SIZE
        assert len(list(source.read_frames())) == 3
