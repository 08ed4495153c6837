"""The `.mlvc` container: a 64-byte header, then records. docs/formats.md has the layout."""

import struct
import zlib
from dataclasses import dataclass
from fractions import Fraction
from typing import Final, final

from mlvcd.codec.blocks import ALIGNMENT, pad_size
from mlvcd.codec.gop import KEYFRAME, Gop
from mlvcd.errors import FormatError, UsageError
from mlvcd.media.picture import VideoFormat
from mlvcd.units.limits import MAX_PERIOD_FRAMES, check_fps
from mlvcd.units.size import Size

MAGIC: Final = b"MLVC1"
LIBMLVC_PREFIX: Final = b"\0\0\0\1\x42\1"
HEADER_STRUCT: Final = struct.Struct("<5sBBB14I")
RECORD_STRUCT: Final = struct.Struct("<IiII")
HEADER_BYTES: Final = 64
RECORD_BYTES: Final = 16
MAX_PAYLOAD_BYTES: Final = 1 << 26
NUMBER_MODULUS: Final = 1 << 24  # record numbers wrap here
DROP_Q: Final = -1  # the q of a drop record

UNSHIFTED_FORMAT: Final = 2
SHIFTED_FORMAT: Final = 3

PROACTIVE_RECOVERY: Final = 1 << 0
RATE_CONTROL: Final = 1 << 1
EXTENDED: Final = 1 << 2
FULL_RANGE: Final = 1 << 3
BT709: Final = 1 << 4
BANDS_SHIFT: Final = 8  # a two-bit field that holds the band count minus one


@dataclass(frozen=True)
class Header:
    video: VideoFormat
    model_id: int | None  # None in an rkvc file, which has no checksums either
    q: int
    gop: Gop
    nonce: int  # makes record checksums unique to this file
    start_utc: int = 0  # seconds; 0 if unknown
    bitrate: int = 0  # 0 for constant quality
    q_shift: bool = True
    bands: int = 1

    def pack(self) -> bytes:
        video, gop = self.video, self.gop
        coded = pad_size(video.size)
        flags = (
            EXTENDED
            | (PROACTIVE_RECOVERY if gop.ltr_period else 0)
            | (RATE_CONTROL if self.bitrate else 0)
            | (FULL_RANGE if video.full_range else 0)
            | (BT709 if video.bt709 else 0)
            | self.bands - 1 << BANDS_SHIFT
        )
        return HEADER_STRUCT.pack(
            MAGIC,
            SHIFTED_FORMAT if self.q_shift else UNSHIFTED_FORMAT,
            coded.width - video.size.width,
            coded.height - video.size.height,
            coded.width,
            coded.height,
            video.fps.numerator,
            video.fps.denominator,
            self.q,
            0,  # the frame count, unknown when the header is written
            gop.length,
            gop.ltr_start,
            gop.ltr_period,
            flags,
            self.bitrate,
            self.model_id or 0,
            self.nonce,
            self.start_utc,
        )


def is_rkvc_header(header: bytes) -> bool:
    """Whether the header has no mlvcd extensions: format 2, with all reserved bytes zero."""
    return header[5:8] == b"\2\0\0" and header[52:HEADER_BYTES] == bytes(12) and not header[44] & EXTENDED


def parse_header(data: bytes) -> Header:
    if not data:
        raise FormatError("the file is empty")
    if data.startswith(LIBMLVC_PREFIX):
        raise FormatError("the framing of Microsoft's libmlvc is unsupported; expected an MLVC1 container")
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise FormatError("not an .mlvc file: it does not begin with MLVC1")
    if data[len(MAGIC) : len(MAGIC) + 1] == b"\1":
        raise FormatError("container format 1, from an early rkvc, is unsupported; expected 2 or 3")
    if len(data) < HEADER_BYTES:
        raise FormatError(f"the header is truncated: {len(data)} of {HEADER_BYTES} bytes")
    fields = HEADER_STRUCT.unpack_from(data)
    version, crop_right, crop_bottom, width, height, fps_num, fps_den, q = fields[1:9]
    length, ltr_start, ltr_period, flags, bitrate, model_id, nonce, start_utc = fields[10:]
    if version not in (UNSHIFTED_FORMAT, SHIFTED_FORMAT):
        raise FormatError(f"container format {version} is unsupported; expected 2 or 3")
    is_rkvc = is_rkvc_header(data)
    if not (is_rkvc or flags & EXTENDED):
        raise FormatError("bad header: extension fields are set, but the EXTENDED flag is not")
    if is_rkvc:  # rkvc stores no colour matrix, so infer it from the size as players do
        flags = BT709 * (min(width, height) > 576) | flags & (PROACTIVE_RECOVERY | RATE_CONTROL)
    if fps_den == 0:
        raise FormatError(f"bad header: the frame rate is {fps_num}/0")
    try:
        size = Size(width - crop_right, height - crop_bottom).check_limits()
        fps = check_fps(Fraction(fps_num, fps_den))
    except UsageError as error:
        raise FormatError(f"bad header: {error}") from None
    if pad_size(size) != (width, height):
        raise FormatError(f"bad header: {width}x{height} is not {size} padded to a multiple of {ALIGNMENT}")
    video = VideoFormat(size, fps, bool(flags & FULL_RANGE), bool(flags & BT709))
    # The GOP fields are informational: decoding follows each record's flags.
    gop = Gop(
        min(length, MAX_PERIOD_FRAMES), min(ltr_start, MAX_PERIOD_FRAMES), min(ltr_period, MAX_PERIOD_FRAMES)
    )
    bands = (flags >> BANDS_SHIFT & 3) + 1
    return Header(
        video,
        None if is_rkvc else model_id,
        q,
        gop,
        nonce,
        start_utc,
        bitrate,
        version == SHIFTED_FORMAT,
        bands,
    )


@final
class Record:
    def __init__(self, number: int, q: int, flags: int, payload: bytes) -> None:
        self.number = number
        self.q = q
        self.flags = flags
        self.payload = payload

    @property
    def is_dropped(self) -> bool:
        return self.q == DROP_Q

    @property
    def is_keyframe(self) -> bool:
        return bool(self.flags & KEYFRAME)


def compute_checksum(header_crc: int, fields: bytes, payload: bytes) -> int:
    """Return the CRC-32 of the file header, the record's first 12 bytes and its payload."""
    return zlib.crc32(payload, zlib.crc32(fields[:12], header_crc))


@final
class Muxer:
    """Serializes the records of one file, adding sequence numbers and checksums."""

    def __init__(self, header: bytes) -> None:
        self.header_crc = zlib.crc32(header)
        self.count = 0

    def pack_frame(self, q: int, flags: int, payload: bytes) -> bytes:
        tagged_flags = flags | self.count % NUMBER_MODULUS << 8
        crc = compute_checksum(self.header_crc, RECORD_STRUCT.pack(len(payload), q, tagged_flags, 0), payload)
        self.count += 1
        return RECORD_STRUCT.pack(len(payload), q, tagged_flags, crc) + payload

    def pack_drops(self, count: int) -> bytes:
        return b"".join([self.pack_frame(DROP_Q, 0, b"") for _ in range(count)])
