from contextlib import suppress

import numpy as np
import pytest

from mlvcd import FormatError
from mlvcd.codec import rans
from support.codec_helpers import decode_values, encode_values
from support.common import flip_bits

TINY = rans.RansTables([4, 2], [1, 0], [1000, 60000, 4000, 536, 65535, 1])


def encode_reference(rows, offsets, indices, values):
    """A direct transcription of the encoder in docs/formats.md."""
    steps = []
    for table, value in zip(indices, values, strict=True):
        row, entry, escape = rows[table], value + offsets[table], len(rows[table]) - 1
        coded = entry if 0 <= entry < escape else escape
        steps.append((sum(row[:coded]), row[coded], 16))
        if coded == escape:
            excess = -2 * entry - 1 if entry < 0 else 2 * (entry - escape)
            digits = [int(digit) for digit in reversed(np.base_repr(excess, 4).lstrip("0"))]
            steps += [(digit, 1, 2) for digit in [3] * (len(digits) // 3) + [len(digits) % 3] + digits]
    state, out = 1 << 23, []
    for start, frequency, bits in reversed(steps):
        while state >= frequency << 31 - bits:
            state, byte = divmod(state, 256)
            out.append(byte)
        state = (state // frequency << bits) + state % frequency + start
    return state.to_bytes(4, "little") + bytes(reversed(out))


def test_empty_input_encodes_to_the_initial_state():
    assert encode_values(TINY, [], []) == bytes.fromhex("00008000")
    assert decode_values(TINY, [], bytes.fromhex("00008000")) == []


@pytest.mark.parametrize("seed", range(30))
def test_random_values_match_the_reference_encoder_and_round_trip(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, 255, 5)
    rows = [(1 + random.multinomial(65536 - n, random.dirichlet([0.1] * n))).tolist() for n in lengths]
    offsets = random.integers(-5, 100, 5).tolist()
    tables = rans.RansTables(lengths, offsets, np.concatenate(rows))
    indices = random.integers(0, 5, 300).tolist()
    values = (
        random.integers(-(2**30), 2**30, 300) >> random.integers(0 if seed % 2 else 22, 31, 300)
    ).tolist()
    stream = encode_values(tables, indices, values)
    assert stream == encode_reference(rows, offsets, indices, values)
    assert decode_values(tables, indices, stream) == values


def test_maximum_length_escapes_round_trip():
    values = [-(2**31), 2**31 - 1] * 500
    assert decode_values(TINY, [1] * 1000, encode_values(TINY, [1] * 1000, values)) == values


def test_truncated_or_extended_stream_is_rejected():
    indices = [0] * 40
    stream = encode_values(TINY, indices, [-1, 1, 7, -300] * 10)
    for corrupt in [*(stream[:length] for length in range(len(stream))), stream + b"\0"]:
        with pytest.raises(FormatError):
            decode_values(TINY, indices, corrupt)


def test_random_and_corrupt_streams_are_rejected_or_canonical():
    random = np.random.default_rng(1)
    tables = rans.RansTables([3], [0], [20000, 20000, 100])  # sums to less than 65536
    streams = [random.bytes(random.integers(0, 8)) for _ in range(2000)]
    # Random bytes are almost never valid, so add valid streams, and each of them with one bit flipped.
    # They have no escapes, because the decoder also accepts an escape with leading zero digits.
    for _ in range(200):
        valid = encode_values(tables, [0] * 9, random.integers(0, 2, 9).tolist())
        streams += [valid, flip_bits(valid, random.integers(len(valid)), 1 << random.integers(8))]
    accepted_count = 0
    for stream in streams:
        with suppress(FormatError):
            assert encode_values(tables, [0] * 9, decode_values(tables, [0] * 9, stream)) == stream
            accepted_count += 1
    assert 200 <= accepted_count <= 400


@pytest.mark.parametrize(
    ("lengths", "offsets", "frequencies"),
    [([], [], []), ([1], [0], [65536]), ([2], [0], [65536, 0]), ([2], [0], [65536, 1]), ([3], [0], [1, 1])],
)
def test_malformed_tables_are_rejected(lengths, offsets, frequencies):
    with pytest.raises(FormatError):
        rans.RansTables(lengths, offsets, frequencies)
