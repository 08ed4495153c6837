"""Selects the pixel format and the size to request from a V4L2 node, allowing for each driver's quirks."""

from fractions import Fraction
from math import log

from mlvcd.capture.pixel_formats import PIXEL_FORMATS, format_fourcc
from mlvcd.capture.source import DEFAULT_FPS, CaptureOptions
from mlvcd.capture.v4l2 import CaptureFormat, CaptureNode
from mlvcd.errors import CaptureError
from mlvcd.media.convert import rotate_size
from mlvcd.units.size import Size

DEFAULT_SIZE = Size(1280, 720)
DEFAULT_SIZES = (DEFAULT_SIZE, Size(960, 720))  # 16:9 and 4:3; both have bundled NPU builds

# These drivers have no scaler. They crop to a size below the sensor's, and clamp a larger size.
CROPPING_DRIVERS = ("rkcif", "rockchip-cif")
OVERSIZED_REQUEST = Size(16384, 16384)
# Drivers with this in their name write the signal's pixel format. One variant accepts any other in S_FMT.
HDMI_RECEIVER = "hdmirx"


def _get_requested_size(options: CaptureOptions) -> Size:
    return rotate_size(options.size, options.rotation) if options.size else DEFAULT_SIZE


def set_format(
    node: CaptureNode, fourcc: int, options: CaptureOptions
) -> tuple[CaptureFormat, Fraction] | None:
    """The resulting format and frame rate, or None if the driver rejects or replaces `fourcc`."""
    size = OVERSIZED_REQUEST if node.driver in CROPPING_DRIVERS else _get_requested_size(options)
    actual = node.set_format(fourcc, size)
    if actual is None or actual.fourcc != fourcc:
        return None
    fps = options.fps or DEFAULT_FPS
    return actual, node.set_fps(fps) or fps


def rank_formats(node: CaptureNode, options: CaptureOptions) -> list[int]:
    """The usable formats, best first: by size, then by frame rate, then in the order of `PIXEL_FORMATS`."""
    size, fps = _get_requested_size(options), options.fps or DEFAULT_FPS
    offered = [node.get_current_fourcc()] if HDMI_RECEIVER in node.driver else list(node.list_formats())
    accepted = [code for code, entry in PIXEL_FORMATS.items() if options.pixel_format in (None, entry.name)]
    scores: dict[int, tuple[float, float]] = {}
    for fourcc in accepted:
        if fourcc in offered and (result := set_format(node, fourcc, options)):
            (width, height), rate = result[0].size, result[1]
            scores[fourcc] = min(1, width / size.width, height / size.height), min(0.99, float(rate / fps))
    if not scores:
        raise CaptureError(
            f"device supports none of {', '.join(PIXEL_FORMATS[fourcc].name for fourcc in accepted)}; "
            f"it offers {', '.join(map(format_fourcc, offered)) or 'no format'}"
        )
    return sorted(scores, key=scores.__getitem__, reverse=True)


def select_default_size(node: CaptureNode, actual: CaptureFormat) -> Size:
    """The size to record, before rotation, if none is configured. A full sensor is scaled down to 720p."""
    width, height = actual.size
    if node.driver not in CROPPING_DRIVERS or height <= DEFAULT_SIZE.height:
        return actual.size
    return min(DEFAULT_SIZES, key=lambda size: abs(log(size.width * height / (size.height * width))))
