"""The limits and defaults of settings, and range checks."""

from fractions import Fraction

from mlvcd.errors import UsageError

MIN_DIMENSION = 64
MAX_SIZE = (3840, 2160)
MIN_FPS, MAX_FPS = Fraction(1, 100), 240
ROTATIONS = (0, 90, 180, 270)
DEFAULT_Q, MAX_Q = 30, 63
DEFAULT_GOP, MAX_PERIOD_FRAMES = 120, 1_000_000
MAX_SEGMENT_DURATION_SECONDS = MAX_WINDOW_SECONDS = 3600
MAX_LABEL_LENGTH = 200
MAX_BANDS = 4
MIN_BITRATE, MAX_BITRATE = 1000, 10**9


def check_range(name: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high or value % 1:
        raise UsageError(f"{name} must be an integer from {low} to {high}, not {value}")
    return int(value)


def check_fps(fps: Fraction | float) -> Fraction:
    if not MIN_FPS <= fps <= MAX_FPS:
        raise UsageError(f"frame rate {float(fps):g} is outside {float(MIN_FPS):g} to {MAX_FPS}")
    return Fraction(fps).limit_denominator(100_000)
