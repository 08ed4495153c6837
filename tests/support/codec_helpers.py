"""Helpers that the codec's test modules share."""

from librt.vecs import vec
from mypy_extensions import i32

from mlvcd import Reader
from mlvcd.codec import rans
from mlvcd.tools.evaluation.metrics import compute_psnr
from support.common import copy_picture


def encode_values(tables, indices, values):
    return rans.encode(tables, vec[i32](indices), vec[i32](values), len(values))


def decode_values(tables, indices, stream):
    return list(rans.decode(tables, vec[i32](indices), stream))


def decode_file(path):
    with Reader(path) as reader:
        return [frame.picture for frame in reader]


def number_pictures(pictures):
    """Return copies whose first eight 8x8 luma blocks show the picture's index in binary."""
    copies = [copy_picture(picture) for picture in pictures]
    for index, picture in enumerate(copies):
        for bit in range(8):
            picture.y[:8, 8 * bit : 8 * bit + 8] = 190 if index >> bit & 1 else 60
    return copies


def assert_is_frame(decoded, expected, sources):
    """Adjacent demo frames also exceed 30 dB, so `expected` must be strictly the nearest of `sources`."""
    score = compute_psnr(decoded, expected)
    assert score > 30
    assert score > max(compute_psnr(decoded, source) for source in sources if source is not expected)
