from dataclasses import replace

import numpy as np
import pytest

from mlvcd import FormatError
from mlvcd.codec.blocks import BlockSplitter, create_blocks, join_blocks, pad_size
from mlvcd.codec.gop import KEYFRAME, MARK, RECOVERY
from mlvcd.media.picture import Picture
from mlvcd.model.catalog import LEGACY_MODELS
from mlvcd.model.package import read_package
from mlvcd.units.size import Size
from support.codec_helpers import encode_values
from support.common import flip_bits, is_same_picture


def generate_symbols(payload, seed):
    random = np.random.default_rng(seed)
    values = random.laplace(0, random.choice([0.7, 5, 400]), payload.count).round().clip(-512, 512)
    return (values * (random.random(payload.count) < random.choice([0.0005, 0.01, 0.2, 1]))).astype(np.int16)


@pytest.mark.parametrize("seed", range(15))
def test_symbols_round_trip(model, seed):
    packer, unpacker = (
        model.create_payload_coder(Size(64 + 16 * (seed % 3), 64 + 16 * (seed % 2))) for _ in range(2)
    )
    for number, flags in enumerate([KEYFRAME, 0, MARK, 0, RECOVERY, 0, KEYFRAME, 0]):
        symbols = generate_symbols(packer, 8 * seed + number)
        original = symbols.copy()
        assert np.array_equal(unpacker.unpack(packer.pack(symbols, flags, 0), flags, 0), original)
        assert np.array_equal(symbols, original)


@pytest.mark.parametrize("flags", [KEYFRAME, RECOVERY])
def test_keyframes_and_recovery_frames_reset_the_contexts(model, flags):
    packer, unpacker = (model.create_payload_coder(Size(64, 64)) for _ in range(2))
    packer.pack(generate_symbols(packer, 1), 0, 0)
    for seed, frame_flags in (2, flags), (3, 0):
        symbols = generate_symbols(packer, seed)
        assert np.array_equal(unpacker.unpack(packer.pack(symbols, frame_flags, 0), frame_flags, 0), symbols)


def test_rejected_payload_leaves_the_contexts_unchanged(model):
    packer, unpacker = (model.create_payload_coder(Size(64, 64)) for _ in range(2))
    symbols = np.random.default_rng(0).integers(-2, 3, packer.count).astype(np.int16)
    valid = packer.pack(symbols, 0, 0)
    with pytest.raises(FormatError):
        unpacker.unpack(valid[:-9], 0, 0)
    assert np.array_equal(unpacker.unpack(valid, 0, 0), symbols)


@pytest.mark.parametrize(
    "corrupt", [lambda c: c[1:], lambda c: c + 9000, lambda c: c / 2], ids=["few", "high", "float"]
)
def test_invalid_context_map_is_rejected(model, corrupt):
    invalid = replace(model, table_arrays={**model.table_arrays, "choices": corrupt(model.context_map)})
    with pytest.raises(FormatError, match="lacks a probability table"):
        invalid.create_payload_coder(Size(64, 64))


def test_keyframe_with_maximum_dc_differences_round_trips(model):
    payload = model.create_payload_coder(Size(80, 80))
    symbols = np.resize(np.array([512, -512], np.int16), payload.count)  # a checkerboard, as the width is odd
    assert np.array_equal(payload.unpack(payload.pack(symbols, True, 0), True, 0), symbols)


def test_most_corrupt_payloads_are_rejected_and_none_crashes(model):
    payload = model.create_payload_coder(Size(64, 64))
    valid = payload.pack(generate_symbols(payload, 3), True, 0)
    random, rejected_count = np.random.default_rng(0), 0
    for attempt in range(600):
        damaged = flip_bits(valid, random.integers(len(valid))) if attempt % 2 else random.bytes(len(valid))
        try:
            payload.unpack(damaged, True, 0)
        except FormatError:
            rejected_count += 1
    assert rejected_count > 500


@pytest.mark.parametrize(
    ("symbols", "cause"),
    [
        ([(0, 4)], "activity level"),
        ([(0, 0), (1, -1)], "do not match their group sum"),
        ([(0, 0), (1, 1 << 20)], "do not match their group sum"),
        ([(0, 0), (1, 1), (1729, 2)], "do not match their group sum"),
        (
            [(0, 0), (1, 1), *((1729 + 17 * channel, 0) for channel in range(16))],
            "do not match their group sum",
        ),
    ],
)
def test_out_of_range_symbols_are_rejected(symbols, cause):
    model = read_package(
        LEGACY_MODELS / "model-e76b4bc5.zip"
    )  # a `group-sums` model, with the default context map
    stream = encode_values(model.tables, *zip(*symbols, strict=True))
    with pytest.raises(FormatError, match=cause):
        model.create_payload_coder(Size(64, 64)).unpack(stream, False, 0)


@pytest.mark.parametrize("size", [Size(64, 64), Size(66, 94), Size(80, 72)], ids=str)
def test_blocks_are_the_space_to_depth_of_the_edge_padded_picture(size):
    random = np.random.default_rng(0)
    y, uv = (
        random.integers(0, 256, (rows, size.width), np.uint8) for rows in (size.height, size.height // 2)
    )
    picture, blocks = Picture.from_nv12(y, uv), create_blocks(size)
    BlockSplitter(size).split_picture(picture, blocks)
    right, bottom = np.subtract(pad_size(size), size)
    planes = [
        np.pad(p, ((0, bottom // k), (0, right // k)), "edge")
        for p, k in zip(picture, (1, 2, 2), strict=True)
    ]
    for i, j in np.ndindex(blocks.shape[:2]):
        cells = [
            p[n * i : n * i + n, n * j : n * j + n].ravel() for p, n in zip(planes, (8, 4, 4), strict=True)
        ]
        assert np.array_equal(blocks[i, j], np.concatenate(cells))
    assert is_same_picture(join_blocks(blocks).cropped(size), picture)
