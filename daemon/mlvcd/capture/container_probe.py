"""Reads a video file's timestamps and detects truncation, without decoding."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import av

EBML_HEADER_ID, SEGMENT_ID = 0x1A45DFA3, 0x18538067
TRANSPORT_PACKET_SIZES = (188, 192, 204)
PREFIX_BYTES = 4096


def has_display_times(container: av.container.InputContainer) -> bool:
    """AVI stores no pts, and the values that FFmpeg generates are out of order."""
    return container.format.name != "avi"


def _group_packets(
    packets: Iterator[av.Packet[av.VideoStream]],
) -> Iterator[list[tuple[int | None, int | None]]]:
    """The pts and dts of the packets from each keyframe to the next."""
    group: list[tuple[int | None, int | None]] = []
    with suppress(av.FFmpegError):  # decoding reports the damage
        for packet in packets:
            if packet.size and packet.is_keyframe:
                yield group
                group = []
            if packet.size:
                group.append((packet.pts, packet.dts))
    yield group


def read_timestamps(path: Path, stream_index: int) -> list[float | None]:
    """Return seconds in display order. Reads the whole file, unless it has an index of all frames."""
    with av.open(f"file:{path}") as container:
        stream = next(stream for stream in container.streams.video if stream.index == stream_index)
        uses_pts, is_reordered = has_display_times(container), stream.video_delay > 0

        def sort_group(group: list[tuple[int | None, int | None]]) -> list[int | None]:
            pts_values = [pts for pts, _ in group if pts is not None]
            if not uses_pts or len(pts_values) < len(group):
                return [dts for _, dts in group]
            return list(sorted(pts_values) if is_reordered else pts_values)

        ticks: Iterator[int | None]
        if len(stream.index_entries) == stream.frames > 0 and "mp4" in container.format.name:
            ticks = (entry.timestamp for entry in stream.index_entries)
        else:
            ticks = chain.from_iterable(map(sort_group, _group_packets(container.demux(stream))))
        tick_seconds = float(stream.time_base or 0)
        return [None if tick is None else tick * tick_seconds for tick in ticks]


def _read_matroska_size(prefix: bytes) -> int:
    """The end of the Segment element; 0 if it is unknown, as in a file that was written to a pipe."""
    end = 0
    for element_id in (EBML_HEADER_ID, SEGMENT_ID):
        if len(prefix) < end + 12 or int.from_bytes(prefix[end : end + 4]) != element_id:
            return 0
        length = 9 - prefix[end + 4].bit_length()  # of the size, which is a variable-length integer
        unknown_size = (1 << 7 * length) - 1
        size = int.from_bytes(prefix[end + 4 : end + 4 + length]) & unknown_size
        if size == unknown_size:
            return 0
        end += 4 + length + size
    return end


def is_truncated(path: Path, stream: av.VideoStream, last_packet_end: int) -> bool:
    """Whether a regular file ends before its header or its index says, or within a unit of fixed size."""
    file_size, index = path.stat().st_size, stream.index_entries
    if len(index) and index[-1].pos + index[-1].size > file_size:
        return True
    with path.open("rb") as file:
        prefix = file.read(PREFIX_BYTES)
    match stream.container.format.name:
        case "matroska,webm":
            return _read_matroska_size(prefix) > file_size
        case "avi":
            return file_size < 8 + int.from_bytes(prefix[4:8], "little") < 1 << 32
        case "mpegts":
            return all(file_size % packet_size for packet_size in TRANSPORT_PACKET_SIZES)
        case "yuv4mpegpipe":
            return last_packet_end < file_size
    return False
