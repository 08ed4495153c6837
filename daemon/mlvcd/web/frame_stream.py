"""Decodes footage to JPEG frames, which a browser can show at any rate without a video codec."""

import json
from collections.abc import Generator
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

from mlvcd.errors import FormatError
from mlvcd.export.fix_index import SPEED_UNITS, FixIndex, format_speed
from mlvcd.export.gpx import RoutePoint
from mlvcd.media.jpeg import PREVIEW_QSCALE, JpegEncoder
from mlvcd.playback.decoder_pool import DecoderPool
from mlvcd.playback.decoding import get_next_number
from mlvcd.playback.seeking import SeekableSegment
from mlvcd.playback.timeline import TimelineSegment
from mlvcd.util.thread_pool import get_cpu_count
from mlvcd.web.anchors import format_anchor
from mlvcd.web.timeline_index import CameraIndex

THUMBNAIL_WIDTH = 240
MAX_PREROLL_SECONDS = 5  # an inexact seek starts at the preceding keyframe if that is at most this far back
MAX_THREADS_PER_GOP = 4
PARALLEL_GOP_COUNT = 2 if get_cpu_count() >= 2 * MAX_THREADS_PER_GOP else 1


def encode_part(fields: dict[str, Any], jpeg: bytes = b"") -> bytes:
    """One part of a frame stream: a line of JSON, followed by the number of bytes in its `bytes` field."""
    return json.dumps({**fields, "bytes": len(jpeg)}).encode() + b"\n" + jpeg


def _load_fixes(camera: CameraIndex, reader: SeekableSegment) -> FixIndex:
    fixes = FixIndex(reader)
    if previous := camera.previous_segments.get(reader.segment.listed.counter):
        with suppress(FormatError, OSError), SeekableSegment(previous) as previous_reader:
            fixes.continue_from(FixIndex(previous_reader))
    return fixes


def _describe_fix(fix: RoutePoint) -> dict[str, Any]:
    """The speed is formatted here in each unit, so that the page rounds it as an export does."""
    speed = None if fix.speed is None else {unit: format_speed(fix.speed, unit) for unit in SPEED_UNITS}
    return {"latitude": fix.latitude, "longitude": fix.longitude, "speed": speed}


class FrameStreamer:
    def __init__(self) -> None:
        self._decoders = DecoderPool(max_idle=4)
        self._get_cached_thumbnail = lru_cache(1024)(self._create_thumbnail)

    def get_thumbnail(self, segment: TimelineSegment, timestamp: float) -> bytes:
        with SeekableSegment(segment) as reader:
            keyframe, _ = reader.find_keyframe(min(reader.find_frame(timestamp), reader.frame_count - 1))
        return self._get_cached_thumbnail(segment, keyframe)

    def _create_thumbnail(self, segment: TimelineSegment, keyframe: int) -> bytes:
        with SeekableSegment(segment) as reader:
            gop = next(reader.read_gops(keyframe, keyframe + 1))
        for frame in list(self._decoders.decode_gop(gop, [], lambda: 1)):
            return JpegEncoder(gop.header.video, THUMBNAIL_WIDTH, PREVIEW_QSCALE).encode(frame.picture)
        raise FormatError(f"{gop.path}: cannot decode keyframe {keyframe}")

    def stream_gop(
        self, camera: CameraIndex, segment: TimelineSegment, timestamp: float, is_exact: bool
    ) -> Generator[bytes]:
        """Yields a header with the position of the next keyframe, then a part for each frame up to there."""
        with SeekableSegment(segment) as reader:
            first = min(reader.find_frame(timestamp), reader.frame_count - 1)
            gop = next(reader.read_gops(first, reader.frame_count))
            fixes = _load_fixes(camera, reader)
        if not is_exact and (first - gop.first) * reader.period <= MAX_PREROLL_SECONDS:
            first = gop.first
        stop = get_next_number(gop.items[-1]) if gop.items else 0
        anchor, next_gop = format_anchor(segment), None
        if first < stop < reader.frame_count:
            next_gop = {"at": reader.get_timestamp(stop), "at_anchor": anchor, "pinned": True}
        elif next_segment := camera.next_segments.get(segment.listed.counter):
            next_gop = {"at": next_segment.start, "at_anchor": format_anchor(next_segment), "pinned": True}
        header = {"next": next_gop, "anchor": anchor, "period": reader.period, "dated": segment.is_dated}
        yield encode_part({**header, "parallel": PARALLEL_GOP_COUNT > 1})
        encoder = JpegEncoder(gop.header.video, None, PREVIEW_QSCALE)
        with closing(
            self._decoders.decode_gop(gop, [], lambda: min(MAX_THREADS_PER_GOP, get_cpu_count()))
        ) as frames:
            for number, kind, picture in frames:
                fix = fixes.get_fix(number)
                fields = {"at": reader.get_timestamp(number), "kind": kind, "fix": fix and _describe_fix(fix)}
                if number == first or (number > first and kind not in ("dropped", "lost")):
                    yield encode_part(fields, encoder.encode(picture))
                elif number == gop.first and not is_exact:  # shown until frame `first` is decoded
                    yield encode_part({**fields, "preview": True}, encoder.encode(picture))
                else:
                    yield encode_part(fields) if number > first else b""
