import json
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mlvcd.cli.output import print_text
from mlvcd.store.layout import get_segment_name
from mlvcd.store.listing import ListedEvent, ListedSegment, StoreListing, list_store
from mlvcd.units.formatting import format_amount, format_utc
from mlvcd.util.text import escape_controls


def _get_segment_fields(segment: ListedSegment) -> dict[str, Any]:
    return {
        "path": segment.path,
        "camera": segment.camera,
        "start": format_utc(segment.start),
        "seconds": round(segment.summary.seconds, 6),
        "frames": segment.summary.frame_count,
        "locked": segment.is_locked,
        "counter": segment.counter,
        "bytes": segment.summary.byte_count,
        "clock": segment.clock.source if segment.start else None,
    }


def _get_event_fields(listed: ListedEvent) -> dict[str, Any]:
    event = listed.event
    fields = {"id": event.id, "trigger": event.trigger, "label": event.label, "time": format_utc(listed.utc)}
    return {**fields, "segments": list(event.segments)}


def _format_local_time(utc: float | None) -> str:
    """Include the UTC offset, because one hour repeats when daylight saving time ends."""
    return time.strftime("%Y-%m-%d %H:%M:%S %z", time.localtime(utc)) if utc else f"{'date unknown':25}"


def _format_lines(listing: StoreListing) -> Iterator[str]:
    width = max((len(segment.camera) for segment in listing.segments), default=0)
    for segment in listing.segments:
        name = f"{segment.camera:>{width}}/{get_segment_name(segment.counter)}"
        size, locked = format_amount(segment.summary.byte_count, "B"), "  locked" * segment.is_locked
        start = _format_local_time(segment.start)
        yield f"{name}  {start}  {segment.summary.seconds:7.1f} s  {size:>7}{locked}"
    for event, utc in listing.events:
        ranges = ", ".join(f"{a} to {b}" if b > a else str(a) for a, b in event.segments.get_ranges())
        label = escape_controls(event.label or "")
        yield f"{event}  {_format_local_time(utc)}  segments {ranges or 'pending'}  {label}".rstrip()
    summaries = [segment.summary for segment in listing.segments]
    minutes, size = (
        sum(s.seconds for s in summaries) / 60,
        format_amount(sum(s.byte_count for s in summaries), "B"),
    )
    yield f"{len(summaries)} segments, {minutes:.1f} minutes, {size}; {len(listing.events)} events"


def main(arguments: Namespace) -> None:
    listing = list_store(arguments.store)
    if arguments.json:
        segments, events = map(_get_segment_fields, listing.segments), map(_get_event_fields, listing.events)
        print(json.dumps({"segments": list(segments), "events": list(events)}))
    else:
        print_text("\n".join(_format_lines(listing)))
