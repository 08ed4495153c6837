"""Maps HDR (PQ and HLG) and wide-gamut pictures to SDR with the primaries of BT.709.

swscale can do this too, but it clips all that is brighter than reference white, and takes seconds to start.
"""

from functools import cache

import av
import numpy as np
from numpy.typing import NDArray

# Transfer characteristics and primaries, as ITU-T H.273 numbers them.
PQ, HLG = 16, 18
BT709_PRIMARIES, BT2020_PRIMARIES, DISPLAY_P3_PRIMARIES = 1, 9, 12

INPUT_FORMAT, INPUT_LEVELS = "gbrp12le", 1 << 12
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
HLG_PEAK_NITS, HLG_SYSTEM_GAMMA = 1000, 1.2
DISPLAY_GAMMA = 2.4  # ITU-R BT.1886
KNEE = 0.5  # of reference white; brighter light is compressed, and approaches SDR white
STRIP_PIXELS = 1 << 15  # processed at a time, so that the intermediate arrays stay in the cache

_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_TO_BT709 = {
    BT709_PRIMARIES: [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]],
    DISPLAY_P3_PRIMARIES: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}


def needs_tone_mapping(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (PQ, HLG) or frame.color_primaries == BT2020_PRIMARIES


@cache
def _build_linear_table(transfer: int) -> NDArray[np.float32]:
    """Linear light for each code, by ITU-R BT.2100: 1 is reference white, or for HLG the scene's peak."""
    signal = np.linspace(0, 1, INPUT_LEVELS)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / REFERENCE_WHITE_NITS
    elif transfer == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:
        light = signal**DISPLAY_GAMMA
    return np.asarray(light, np.float32)


def _map_pixels(codes: NDArray[np.uint16], transfer: int, primaries: int) -> NDArray[np.float32]:
    """`codes` has a row each for R, G and B. The result is from 0 to 255."""
    light = _build_linear_table(transfer).take(codes, mode="clip")
    if transfer == HLG:
        light *= HLG_PEAK_NITS / REFERENCE_WHITE_NITS * (_BT2020_LUMA @ light) ** (HLG_SYSTEM_GAMMA - 1)
    light = np.array(_TO_BT709.get(primaries, _BT2020_TO_BT709), np.float32) @ light
    if transfer in (PQ, HLG):  # one gain for all three channels keeps the hue
        peak = np.maximum(light.max(axis=0), KNEE)
        light *= (1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)) / peak
    return np.asarray(255 * light.clip(0, 1) ** (1 / DISPLAY_GAMMA) + 0.5, np.float32)


def map_to_sdr(frame: av.VideoFrame, transfer: int, primaries: int) -> av.VideoFrame:
    """From a full-range frame in `INPUT_FORMAT` to one in `rgb24`."""
    green, blue, red = (
        np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2)[: frame.height, : frame.width]
        for plane in frame.planes
    )
    result = np.empty((frame.height, frame.width, 3), np.uint8)
    row_count = max(1, STRIP_PIXELS // frame.width)
    for top in range(0, frame.height, row_count):
        rows = slice(top, top + row_count)
        codes = np.stack([red[rows], green[rows], blue[rows]]).reshape(3, -1)
        for channel, values in enumerate(_map_pixels(codes, transfer, primaries)):
            result[rows, :, channel] = values.reshape(-1, frame.width)
    return av.VideoFrame.from_numpy_buffer(result, "rgb24")
