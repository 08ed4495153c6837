"""Decodes records to one picture per frame. Dropped and lost frames repeat the previous picture."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from mlvcd.codec.container import HEADER_BYTES, RECORD_BYTES, Header, Record
from mlvcd.codec.decoder import Decoder
from mlvcd.codec.demuxer import Damage
from mlvcd.codec.gop import RECOVERY
from mlvcd.errors import FormatError
from mlvcd.media.picture import Picture

type FrameKind = Literal["key", "predicted", "recovery", "dropped", "lost"]

# Removed records leave no bytes that bound their count, so the number of substituted frames is limited.
MAX_REMOVED_FRAMES = 1800


class DecodedFrame(NamedTuple):
    number: int
    kind: FrameKind
    picture: Picture


def get_byte_length(item: Record | Damage) -> int:
    return item.length if isinstance(item, Damage) else RECORD_BYTES + len(item.payload)


def get_next_number(item: Record | Damage) -> int:
    return item.frame + item.frames if isinstance(item, Damage) else item.number + 1


def decode_records(
    decoder: Decoder,
    header: Header,
    items: Iterable[Record | Damage],
    damage: list[Damage],
    offset: int = HEADER_BYTES,
) -> Iterator[DecodedFrame]:
    """Decode `items`, which begin at byte `offset` of their file. Errors are appended to `damage`."""
    video = header.video
    picture = _set_read_only(Picture.filled(video.size, 0 if video.full_range else 16))
    removed_budget = MAX_REMOVED_FRAMES
    for item in items:
        if isinstance(item, Damage):
            damage.append(item)
            offset = item.offset
            if item.frames:
                decoder.skip_lost_records(get_next_number(item) - 1, item.coded, item.flags, header.gop)
            present_count = min(item.frames, item.length // RECORD_BYTES)
            removed_count = min(item.frames - present_count, removed_budget)
            removed_budget -= removed_count
            for number in range(item.frame, item.frame + present_count + removed_count):
                yield DecodedFrame(number, "lost", picture)
        else:
            kind = _classify_record(item)
            try:
                picture = picture if item.is_dropped else _set_read_only(decoder.decode(item))
            except FormatError as error:
                # A missing reference is a consequence of damage that is already listed.
                if decoder.can_decode(item) or not damage:
                    damage.append(Damage(offset, get_byte_length(item), item.number, 1, str(error)))
                decoder.skip_lost_records(item.number, 1, item.flags, header.gop)
                kind = "lost"
            yield DecodedFrame(item.number, kind, picture)
        offset += get_byte_length(item)


def _classify_record(record: Record) -> FrameKind:
    if record.is_dropped:
        return "dropped"
    if record.is_keyframe:
        return "key"
    return "recovery" if record.flags & RECOVERY else "predicted"


def _set_read_only(picture: Picture) -> Picture:
    for plane in picture:
        plane.flags.writeable = False
    return picture
