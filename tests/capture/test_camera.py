"""V4L2 capture against a fake driver. The VM tests repeat this with a real driver."""

import errno
import threading
import time
from contextlib import closing
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from linuxpy.video import raw

from mlvcd.capture import camera
from mlvcd.capture.camera import Camera
from mlvcd.capture.source import CaptureOptions
from mlvcd.errors import CaptureError
from mlvcd.media.convert import to_frame
from mlvcd.media.picture import Picture, VideoFormat
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.units.size import Size
from support.board_drivers import HdmirxDriver, RkcifDriver, UsbBus, UvcDriver
from support.common import SIZE, copy_picture, is_same_picture
from support.doubles import FakeDriver

NV12 = {"NV12": (*SIZE, 30, [128])}


def pad_rows(array, stride):
    return np.pad(array, ((0, 0), (0, stride - array.shape[1])), constant_values=0xEE).tobytes()


def interleave_planes(*planes):
    return np.dstack(planes).reshape(len(planes[0]), -1)


def pack_planes(name, picture, strides):
    """A picture as the bytes of each memory plane."""
    y, uv = picture.y, interleave_planes(picture.u, picture.v)
    match name:
        case "NV12":
            return [pad_rows(y, strides[0]) + pad_rows(uv, strides[0])]
        case "NM12":
            return [pad_rows(y, strides[0]), pad_rows(uv, strides[1])]
        case "NV16":
            return [pad_rows(y, strides[0]) + pad_rows(uv.repeat(2, 0), strides[0])]
        case "NV24":
            full = interleave_planes(*(plane.repeat(2, 0).repeat(2, 1) for plane in picture[1:]))
            return [pad_rows(y, strides[0]) + pad_rows(full, 2 * strides[0])]
        case "YUYV":
            return [pad_rows(interleave_planes(y, uv.repeat(2, 0)), strides[0])]
        case "UYVY":
            return [pad_rows(interleave_planes(uv.repeat(2, 0), y), strides[0])]


def encode_mjpeg(picture):
    codec = av.CodecContext.create("mjpeg", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = *SIZE, "yuvj422p", Fraction(1, 30)
    codec.options = {"qmin": "1", "qmax": "1", "huffman": "default"}
    frame = to_frame(picture, VideoFormat(SIZE, Fraction(30), full_range=True))
    content = bytes(codec.encode(frame.reformat(format="yuvj422p"))[0])
    while (start := content.find(b"\xff\xc4")) >= 0:  # USB cameras leave the Huffman tables out
        content = content[:start] + content[start + 2 + int.from_bytes(content[start + 2 : start + 4]) :]
    return content


def open_camera(driver, **options):
    return closing(Camera(Path("/dev/fake"), CaptureOptions(**options), lambda path: driver))


def read_frames(source, count):
    with closing(source.stream_frames(threading.Event())) as captures:
        return [(c.timestamp, (p := c.get_picture()) and copy_picture(p)) for c in islice(captures, count)]


@pytest.mark.parametrize(
    ("name", "strides", "multiplanar", "is_exact"),
    [
        ("NV12", [128], False, True),
        ("NV12", [160], False, True),
        ("NV12", [192], True, True),
        ("NM12", [192, 256], True, True),
        ("YUYV", [256], False, False),
        ("YUYV", [320], True, False),
        ("UYVY", [272], False, False),
        ("NV16", [192], True, False),
        ("NV24", [192], True, False),
    ],
)
def test_every_pixel_format_gives_the_same_picture(pictures, name, strides, multiplanar, is_exact):
    frames = [pack_planes(name, picture, strides) for picture in pictures[:7]]
    driver = FakeDriver({name: (*SIZE, 25, strides)}, frames, multiplanar)
    with open_camera(driver) as source:
        assert source.video == VideoFormat(SIZE, Fraction(25))
        for (_, actual), picture in zip(read_frames(source, 7), pictures[:7], strict=True):
            assert np.array_equal(actual.y, picture.y)
            assert is_same_picture(actual, picture) if is_exact else compute_psnr(actual, picture) > 68
    assert driver.closed


def test_bgr_becomes_limited_range_yuv():
    red = np.full((72, 128, 3), (40, 48, 190), np.uint8).reshape(72, -1)
    with open_camera(FakeDriver({"BGR3": (*SIZE, 30, [448])}, [[pad_rows(red, 448)]], True)) as source:
        ((_, picture),) = read_frames(source, 1)
        assert not source.video.full_range
    assert [plane.mean() for plane in picture] == pytest.approx((93, 103, 191), abs=1)


def test_mjpeg_is_full_range_and_a_corrupt_frame_affects_no_other(pictures):
    frames = [[encode_mjpeg(pictures[0])], [b"\xff\xd8 rubbish"], [b""], [encode_mjpeg(pictures[3])]]
    with open_camera(FakeDriver({"MJPG": (*SIZE, 30, [0])}, frames)) as source:
        actual = [picture for _, picture in read_frames(source, 4)]
        assert source.video.full_range
    assert actual[1:3] == [None, None]
    assert min(compute_psnr(actual[n], pictures[n]) for n in (0, 3)) > 42


@pytest.mark.parametrize(
    ("rotation", "rotate_plane"),
    [(180, lambda p: p[::-1, ::-1]), (90, lambda p: p[::-1].T), (270, lambda p: p.T[::-1])],
)
def test_pictures_are_rotated_clockwise(pictures, rotation, rotate_plane):
    with open_camera(
        FakeDriver(NV12, [pack_planes("NV12", pictures[0], [128])]), rotation=rotation
    ) as source:
        ((_, actual),) = read_frames(source, 1)
        assert actual.size == source.video.size
    assert is_same_picture(actual, map(rotate_plane, pictures[0]))


def test_an_unsupported_size_is_produced_by_scaling(pictures):
    with open_camera(
        FakeDriver(NV12, [pack_planes("NV12", pictures[0], [128])]), size=Size(64, 72)
    ) as source:
        ((_, actual),) = read_frames(source, 1)
    assert compute_psnr(actual, [plane[:, ::2] / 2 + plane[:, 1::2] / 2 for plane in pictures[0]]) > 38


@pytest.mark.parametrize(
    ("yuyv", "options", "expected_format", "fps"),
    [
        ((1280, 720, 30), {}, "yuyv", 30),
        ((1280, 720, 10), {}, "mjpeg", 30),
        ((640, 480, 30), {}, "mjpeg", 30),
        ((1280, 720, 10), {"fps": Fraction(5)}, "yuyv", 5),
        ((1280, 720, 10), {"pixel_format": "yuyv"}, "yuyv", 10),
    ],
)
def test_raw_pixels_are_chosen_unless_they_are_too_slow_or_small(yuyv, options, expected_format, fps):
    driver = FakeDriver({"MJPG": (1280, 720, 30, [0]), "YUYV": (*yuyv, [2560]), "H264": (1280, 720, 30, [0])})
    with open_camera(driver, **options) as source:
        assert expected_format in source.description
        assert source.video.fps == fps
        assert driver.code.to_bytes(4, "little") == {"yuyv": b"YUYV", "mjpeg": b"MJPG"}[expected_format]


def test_a_full_range_node_without_rate_control_gets_the_default_rate():
    refuse = {"S_PARM": errno.ENOTTY, "G_PARM": errno.ENOTTY}
    colours = {"quantization": raw.Quantization.FULL_RANGE, "colorspace": raw.Colorspace.REC709}
    with open_camera(FakeDriver(NV12, multiplanar=True, refuse=refuse, **colours)) as source:
        assert source.video == VideoFormat(SIZE, Fraction(30), full_range=True, bt709=True)


def create_quadrant_picture(size):
    """Luma is 40, 90, 140 and 190 in its four quadrants."""
    y = np.array([[40, 90], [140, 190]], np.uint8).repeat(size.height // 2, 0).repeat(size.width // 2, 1)
    chroma = np.full_like(y[::2, ::2], 128)
    return Picture(y, chroma, chroma)


@pytest.mark.parametrize(
    ("sensor_size", "configured_size", "expected_size"),
    [
        (Size(1920, 1080), None, Size(1280, 720)),
        (Size(1920, 1080), Size(640, 360), Size(640, 360)),
        (Size(1920, 1080), Size(1920, 1080), Size(1920, 1080)),
        (Size(2592, 1944), None, Size(960, 720)),
        (Size(640, 480), None, Size(640, 480)),
    ],
)
def test_rkcif_records_the_whole_sensor(sensor_size, configured_size, expected_size):
    with open_camera(RkcifDriver(create_quadrant_picture(sensor_size)), size=configured_size) as source:
        ((_, picture),) = read_frames(source, 1)
    assert picture.size == expected_size
    assert picture.y[[0, 0, -1, -1], [0, -1, 0, -1]].tolist() == [40, 90, 140, 190]


@pytest.mark.parametrize("checks_format", [True, False])
@pytest.mark.parametrize("signal_format", ["NV12", "NV16", "NV24"])
def test_hdmirx_is_read_in_the_signals_format(pictures, signal_format, checks_format):
    frames = [pack_planes(signal_format, pictures[0], [SIZE.width])]
    with open_camera(HdmirxDriver(signal_format, SIZE, frames, checks_format)) as source:
        ((_, picture),) = read_frames(source, 1)
    assert compute_psnr(picture, pictures[0]) > 68


def test_hdmirx_refuses_a_configured_format_that_is_not_the_signals():
    with pytest.raises(CaptureError, match="device supports none of nv12; it offers BGR3"):
        open_camera(HdmirxDriver("BGR3", SIZE, [], checks_format=False), pixel_format="nv12")


def test_hdmirx_frames_are_read_from_cached_memory(pictures):
    driver = HdmirxDriver("NV12", SIZE, [pack_planes("NV12", pictures[0], [SIZE.width])])
    with open_camera(driver) as source:
        assert len(read_frames(source, 1)) == 1
    assert driver.uncached_frame_count == 0


def test_a_second_usb_camera_uses_mjpeg_when_the_bus_is_full(pictures):
    bus = UsbBus(free_bandwidth=5)
    with (
        open_camera(UvcDriver(bus, SIZE)) as first,
        open_camera(UvcDriver(bus, SIZE, [[encode_mjpeg(pictures[0])]])) as second,
    ):
        ((_, picture),) = read_frames(second, 1)
    assert first.description == "/dev/fake (Fake camera, yuyv, 128x72)"
    assert second.description.endswith("mjpeg, 128x72), as the USB bus has no bandwidth left for yuyv")
    assert second.video.full_range
    assert compute_psnr(picture, pictures[0]) > 42


@pytest.mark.parametrize(
    ("free_bandwidth", "pixel_format", "rejected"), [(0, None, "yuyv, mjpeg"), (1, "yuyv", "yuyv")]
)
def test_a_full_usb_bus_is_named_as_the_cause(free_bandwidth, pixel_format, rejected):
    driver = UvcDriver(UsbBus(free_bandwidth), SIZE)
    with pytest.raises(CaptureError, match=f"the USB bus has no bandwidth left for {rejected}; connect"):
        open_camera(driver, pixel_format=pixel_format)
    assert driver.closed


def test_frames_captured_before_reading_began_are_discarded(pictures):
    driver = FakeDriver(NV12, [pack_planes("NV12", picture, [128]) for picture in pictures[:4]])
    with open_camera(driver) as source:
        driver.filled_count = driver.BUFFERS
        ((_, picture),) = read_frames(source, 1)
    assert is_same_picture(picture, pictures[driver.BUFFERS])


def test_corrupt_and_short_buffers_give_no_picture_and_invalid_timestamps_are_replaced(pictures):
    planes, now = pack_planes("NV12", pictures[0], [128]), time.monotonic()
    frames = [
        {"planes": planes, "seconds": now - 0.5},
        {"planes": planes, "flags": raw.BufferFlag.ERROR},
        {"planes": [planes[0][:-1]]},
        {"planes": planes, "seconds": now + 4000},
        {"planes": planes, "seconds": now - 0.5, "flags": raw.BufferFlag.TIMESTAMP_COPY},
    ]
    with open_camera(FakeDriver(NV12, frames)) as source:
        (first, _), (_, short), (wrapped, _), (foreign, _) = read_frames(source, 4)
    assert first == pytest.approx(now - 0.5, abs=1e-5)
    assert short is None
    # Each is replaced by its arrival time, and the burst of three then fills the slots up to that.
    assert now - 2 / 30 <= wrapped < foreign <= time.monotonic() + 1 / 30


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"refuse": {"S_FMT": errno.EBUSY}}, "device is busy"),
        ({"refuse": {"REQBUFS": errno.EBUSY}}, "device is busy"),
        ({"refuse": {"QUERYCAP": errno.ENOTTY}}, "not a V4L2 device"),
        ({"capabilities": raw.Capability.META_CAPTURE | raw.Capability.STREAMING}, "does not capture video"),
        ({"formats": {"RG10": (*SIZE, 30, [256])}}, "it offers RG10"),
        ({"frames": [{"errno": errno.ENODEV}]}, "device was disconnected"),
        ({"frames": [{"errno": errno.EIO}]}, "Input/output error"),
        ({}, "received no picture"),
    ],
)
def test_faults_name_the_camera_and_the_cause(monkeypatch, options, cause):
    monkeypatch.setattr(camera, "START_TIMEOUT_SECONDS", 0)
    driver = FakeDriver(**{"formats": NV12, **options})
    with pytest.raises(CaptureError, match=f"camera /dev/fake: .*{cause}"), open_camera(driver) as source:
        read_frames(source, 1)
    assert driver.closed
