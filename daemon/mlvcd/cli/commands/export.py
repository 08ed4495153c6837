import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlvcd.cli.output import create_progress_bar, print_result
from mlvcd.errors import FormatError, MlvcdError, UsageError
from mlvcd.export.archive import count_progress_steps, export_original, is_zip_name
from mlvcd.export.gpx import write_gpx
from mlvcd.export.open_event import describe_missing_end, wait_for_event_end
from mlvcd.export.plan import plan_export
from mlvcd.export.time_range import parse_time_range
from mlvcd.export.video import ExportOptions, export_mp4
from mlvcd.playback.timeline import Selection, Timeline, format_local_time
from mlvcd.store.layout import is_write_locked, normalize_camera_name
from mlvcd.units.formatting import format_duration, format_utc
from mlvcd.util.atomic_file import write_atomically

type _Report = tuple[dict[str, Any], list[str]]  # JSON fields and text lines


def _select_footage(timeline: Timeline, arguments: Namespace) -> tuple[Selection, list[str]]:
    """Return the selection, and notes about footage that it may lack."""
    has_time_range = arguments.start is not None or arguments.stop is not None
    if has_time_range + (arguments.event is not None) + (arguments.segments is not None) > 1:
        raise UsageError("select the footage with only one of --from and --to, --event, and --segments")
    if arguments.event is not None:
        selection = timeline.select_event(arguments.event)
        return selection, describe_missing_end(timeline, timeline.get_event(arguments.event))
    if arguments.segments:
        return timeline.select_counters(*arguments.segments), []
    if not has_time_range:
        return timeline.select_all(), []
    now = time.time()
    footage_end = timeline.dated[-1].end if timeline.dated else now
    start, stop = parse_time_range(arguments.start, arguments.stop, now, footage_end)
    overlapping = (segment for segment in timeline.segments if segment.start < stop and segment.end > start)
    notes = []
    if undated := [segment.listed.counter for segment in overlapping if not segment.is_dated]:
        notes.append(f"undated footage may be in this range; add --segments {undated[0]}-{undated[-1]}")
    return timeline.select_time_range(start, stop), notes


def _get_speed_unit(arguments: Namespace) -> str | None:
    return "mph" if arguments.mph else "km/h" if arguments.speed or arguments.gps else None


def _build_options(arguments: Namespace, on_progress: Callable[[], object]) -> ExportOptions:
    return ExportOptions(
        arguments.burn,
        _get_speed_unit(arguments),
        arguments.model,
        arguments.backend,
        on_progress,
        is_write_locked(arguments.store),
        show_position=arguments.gps,
    )


def _export_video(path: Path, selection: Selection, arguments: Namespace) -> _Report:
    plan = plan_export(selection)
    with write_atomically(path) as temporary_path, create_progress_bar("exporting", plan.frame_count) as bar:
        frame_count = export_mp4(temporary_path, plan, _build_options(arguments, bar.update))
    first, last, size = plan.ranges[0], plan.ranges[-1], plan.video.size
    start, end = first.start if first.segment.is_dated else None, last.end if last.segment.is_dated else None
    fields = {
        "frames": frame_count,
        "seconds": round(plan.seconds, 6),
        "width": size.width,
        "height": size.height,
        "start": format_utc(start),
        "end": format_utc(end),
        "gaps": [
            {"at": gap.at, "start": format_utc(gap.start), "seconds": gap.seconds, "reboot": gap.reboot}
            for gap in plan.gaps
        ],
        "damage": plan.errors,
    }
    time_range = (
        f"from {format_local_time(start)} to {format_local_time(end)}" if start and end else "not fully dated"
    )
    summary = f"{path}: {frame_count} frames of {size}, {format_duration(plan.seconds)}, {time_range}"
    return fields, [summary, *map(str, plan.gaps)]


def _export_track(path: Path, selection: Selection, arguments: Namespace) -> _Report:
    with write_atomically(path) as temporary_path:
        point_count = write_gpx(temporary_path, selection)
    return {"points": point_count}, [f"{path}: {point_count} points"]


def _export_segments(path: Path, selection: Selection, arguments: Namespace) -> _Report:
    with create_progress_bar("copying", count_progress_steps(path, selection), "steps") as bar:
        result = export_original(path, selection, _build_options(arguments, bar.update))
    summary = f"{path}: {len(result.segments)} complete segments and their journals, with any GPS positions"
    fields = {"segments": result.segments, "videos": result.videos, "notes": result.notes}
    return fields, ["; ".join([summary, *result.videos])]


def main(arguments: Namespace) -> None:
    path, suffix = arguments.output, arguments.output.suffix.lower()
    exporters = {".mp4": _export_video, ".gpx": _export_track}
    exporter = _export_segments if arguments.original else exporters.get(suffix)
    if exporter is None:
        raise UsageError(f"output {path} must end in .mp4 or .gpx, unless --original is given")
    if arguments.original and suffix in exporters:
        raise UsageError(f"--original writes a directory or a .zip file, not {suffix}")
    has_video = exporter == _export_video or (arguments.original and is_zip_name(path))
    if not has_video and (arguments.burn or (arguments.original and _get_speed_unit(arguments))):
        raise UsageError("--burn, --speed, --mph and --gps require an MP4 or .zip output")
    timeline = Timeline(arguments.store)
    if arguments.event is not None:
        timeline = wait_for_event_end(timeline, arguments.event, lambda text: print(text, file=sys.stderr))
    selection, notes = _select_footage(timeline, arguments)
    camera = normalize_camera_name(arguments.camera or "")
    if camera and camera not in selection.cameras:
        raise MlvcdError(f"the footage is not from {camera}, but from {', '.join(selection.cameras)}")
    if not camera and not arguments.original:
        camera, *others = selection.cameras
        if others:
            notes.append(f"exported camera {camera}; for {' or '.join(others)}, give --camera")
    if camera:
        selection = selection.select_camera(camera)
    fields, lines = exporter(path, selection, arguments)
    notes += fields.pop("notes", [])
    counters = [segment.listed.counter for segment in selection.segments]
    fields = {"path": str(path), "cameras": selection.cameras, "segments": counters, **fields, "notes": notes}
    print_result(arguments.json, fields, "\n".join(lines + notes))
    if damage := fields.get("damage"):
        more = f", and {len(damage) - 1} more" if len(damage) > 1 else ""
        raise FormatError(f"{damage[0]}{more}; the picture freezes there")
