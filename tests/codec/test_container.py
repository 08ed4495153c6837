import random
import struct
import zlib
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import pytest

from mlvcd import FormatError
from mlvcd.codec.container import Header, Muxer, Record, parse_header
from mlvcd.codec.demuxer import Damage, Demuxer
from mlvcd.codec.gop import Gop
from mlvcd.media.picture import VideoFormat
from mlvcd.units.size import Size
from support.common import find_record_offsets, flip_bits

VIDEO = VideoFormat(Size(634, 360), Fraction(30000, 1001), full_range=True, bt709=True)
HEADER = Header(VIDEO, 0xA1B2C3D4, 21, Gop(64, 8, 16), nonce=0x01020304, start_utc=0x70000000, bitrate=0x5000)


def make_file(header=HEADER, seed=0, count=20):
    rng, muxer = random.Random(seed), Muxer(header.pack())
    parts = [
        muxer.pack_drops(1)
        if n % 5 == 3
        else muxer.pack_frame(n % 64, n == 0, rng.randbytes(rng.randint(4, 90)))
        for n in range(count)
    ]
    return header.pack() + b"".join(parts)


def scan_records(content, reads=None):
    def read(offset, count):
        if reads is not None:
            reads.append(count)
        return content[offset : offset + count]

    items = list(iter(Demuxer(content[:64], read, len(content)).read_next, None))
    return [i.number for i in items if isinstance(i, Record)], [i for i in items if isinstance(i, Damage)]


def test_the_header_has_the_documented_layout():
    assert HEADER.pack() == bytes.fromhex(
        "4d4c564331 03 06 08 80020000 70010000 30750000 e9030000 15000000 00000000"
        "40000000 08000000 10000000 1f000000 00500000 d4c3b2a1 04030201 00000070"
    )
    assert parse_header(HEADER.pack()) == HEADER
    assert replace(HEADER, q_shift=False).pack()[5] == 2


def test_records_have_the_documented_layout():
    muxer = Muxer(HEADER.pack())
    for record, fields, payload in [
        (muxer.pack_frame(21, 1, b"abcd"), bytes.fromhex("04000000 15000000 01000000"), b"abcd"),
        (muxer.pack_drops(1), bytes.fromhex("00000000 ffffffff 00010000"), b""),
    ]:
        assert record == fields + struct.pack("<I", zlib.crc32(HEADER.pack() + fields + payload)) + payload


@pytest.mark.parametrize(
    ("offset", "patch", "cause"),
    [
        (0, b"RIFF", "not an .mlvc file"),
        (5, b"\x01", "from an early rkvc"),
        (6, b"\x07", "is odd"),
        (6, b"\x20", "not 608x360 padded"),
        (8, b"\xf0\xff\xff\xff", "outside 64x64 to 3840x2160"),
        (12, bytes(4), "outside 64x64"),
        (16, bytes(4), "frame rate 0"),
        (20, bytes(4), "frame rate"),
        (44, bytes(4), "the EXTENDED flag is not"),
    ],
)
def test_invalid_header_error_names_the_cause(offset, patch, cause):
    valid = HEADER.pack()
    with pytest.raises(FormatError, match=cause):
        parse_header(valid[:offset] + patch + valid[offset + len(patch) :])


def test_fuzzed_header_is_rejected_or_within_limits():
    rng, accepted_count = random.Random(0), 0
    for _ in range(3000):
        content = flip_bits(HEADER.pack(), rng.randrange(64), rng.randrange(256))[: rng.randint(0, 400)]
        with suppress(FormatError):
            video = parse_header(content).video
            assert video.size.is_within_max()
            assert 0 < video.fps <= 240
            accepted_count += 1
    assert 0 < accepted_count < 3000


def test_truncation_at_any_byte_keeps_every_complete_record():
    content = make_file()
    offsets = find_record_offsets(content)
    for length in range(64, len(content) + 1):
        numbers, damage = scan_records(content[:length])
        assert numbers == list(range(sum(end <= length for end in offsets[1:])))
        assert [d.cause for d in damage] == ([] if length in offsets else ["the file is cut"])


def test_any_bit_flip_loses_only_its_record():
    content = make_file(count=8)
    offsets = find_record_offsets(content)
    for number in range(8):
        for offset in range(offsets[number], offsets[number + 1]):
            for bit in range(8):
                numbers, (damage,) = scan_records(flip_bits(content, offset, 1 << bit))
                assert numbers == [n for n in range(8) if n != number]
                assert damage.offset == offsets[number]
                assert damage.frame == number


@pytest.mark.parametrize("seed", range(40))
def test_every_record_outside_an_overwritten_range_is_found(seed):
    rng, content = random.Random(seed), make_file(seed=seed, count=900)
    start = rng.randrange(64, len(content))
    stop = min(len(content), start + rng.choice([10, 512, 40_000]))
    stale = make_file(replace(HEADER, nonce=9), seed, 900)  # the same records, from another segment
    filler = rng.choice([bytes(len(content)), b"\xff" * len(content), rng.randbytes(len(content)), stale])
    corrupt = content[:start] + filler[start:stop] + content[stop:]
    offsets = find_record_offsets(content)
    intact = [
        n for n in range(900) if corrupt[offsets[n] : offsets[n + 1]] == content[offsets[n] : offsets[n + 1]]
    ]
    assert scan_records(corrupt)[0] == intact


def test_removed_repeated_and_trailing_bytes_are_reported():
    content = make_file()
    offsets = find_record_offsets(content)
    numbers, (damage,) = scan_records(content[: offsets[4]] + content[offsets[7] :])
    assert numbers[3:5] == [3, 7]
    assert damage.cause == "missing records"
    assert damage.frames == 3
    numbers, (damage,) = scan_records(content[: offsets[7]] + content[offsets[4] :])
    assert numbers == list(range(20))
    assert damage.frames == 0
    assert scan_records(content + bytes(5000))[1][0].cause == "the file ends in zeros"
    assert scan_records(flip_bits(content, 57))[1][0].cause == "no record matches the header's checksum"


def test_record_numbers_wrap():
    muxer = Muxer(HEADER.pack())
    content, numbers = HEADER.pack(), [0, 6_000_000, 12_000_000, 2**24 - 1, 2**24, 2**24 + 1]
    for muxer.count in numbers:
        content += muxer.pack_drops(1)
    assert scan_records(content)[0] == numbers


def test_false_record_matches_are_scanned_in_linear_time():
    content, reads = HEADER.pack() + struct.pack("<IiII", 200_000, 5, 0, 0) * 30_000, []
    assert scan_records(content, reads)[0] == []
    assert sum(reads) < 2**26 + 20 * len(content)
