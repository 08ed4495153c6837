"""The README.txt of exported originals, for a recipient who does not know mlvcd."""

from collections.abc import Iterable
from typing import NamedTuple

from mlvcd.store.layout import CLOCKS_NAME
from mlvcd.store.listing import ListedEvent
from mlvcd.store.manifest import MANIFEST
from mlvcd.units.formatting import format_utc
from mlvcd.util.text import escape_controls

README_TEMPLATE = f"""These are original recordings, byte for byte as the recorder wrote and signed them.
{{videos}}
To check them you need mlvcd, which is free software for Linux, macOS and Windows:

    mlvcd verify PATH --key KEY     checks that nothing was changed; PATH is the zip, or this directory
    mlvcd export . video.mp4        in this directory, makes a video from the originals
    mlvcd serve .                   shows them in a browser

Get KEY from the recorder's owner, or from a record made before the incident. These files name:

{{keys}}

`verify` names all that no signature covers, which includes this note. Keep the files together: each .journal
holds signatures, times and any GPS positions, and {MANIFEST} lists the files and the events.
There is no sound. Times here are UTC.

{{events}}{{segments}}
{{unproved}}"""
VIDEO_NOTE = """
To watch, open {names} in any player; the subtitles give the time. A video is converted from the
originals at export, so it is not signed. In a dispute, make it again from originals that pass `verify`.
"""
UNPROVED_NOTE = f"""
* The recorder's clock was set only after this was recorded. The date follows from that later setting,
  which is in {CLOCKS_NAME} and is not covered by a signature.
"""


class SegmentLine(NamedTuple):
    name: str
    start: float | None
    seconds: float
    has_unproved_date: bool


def build_readme(
    keys: Iterable[str], segments: list[SegmentLine], events: list[ListedEvent], videos: list[str]
) -> bytes:
    event_lines = [
        escape_controls(f"{event}  {format_utc(utc) or 'date unknown'}  {event.label or ''}".rstrip()) + "\n"
        for event, utc in events
    ]
    return README_TEMPLATE.format(
        videos=VIDEO_NOTE.format(names=" or ".join(videos)) if videos else "",
        keys="\n".join(map(escape_controls, keys)),
        events="".join(event_lines) + "\n" * bool(events),
        segments="\n".join(
            f"{name}  {format_utc(start) or 'date unknown'}{'*' * is_unproved}  {seconds:.1f} s"
            for name, start, seconds, is_unproved in segments
        ),
        unproved=UNPROVED_NOTE * any(line.has_unproved_date for line in segments),
    ).encode()
