from argparse import Namespace
from typing import Any

from mlvcd.cli.output import format_quality, format_table, print_result
from mlvcd.codec.demuxer import Damage
from mlvcd.codec.gop import RECOVERY
from mlvcd.errors import FormatError
from mlvcd.store.dated_reader import DatedSegmentReader, describe_damage
from mlvcd.units.formatting import format_amount, format_model_id

MAX_KEYFRAMES = 8  # listed in the text output


def _scan_recording(recording: DatedSegmentReader) -> tuple[dict[str, Any], list[Damage]]:
    frame_count = drop_count = recovery_count = 0
    keyframes: list[int] = []
    damage: list[Damage] = []
    for item in recording.scan():
        if isinstance(item, Damage):
            damage.append(item)
            continue
        frame_count = item.number + 1
        drop_count += item.is_dropped
        recovery_count += bool(item.flags & RECOVERY)
        if item.is_keyframe:
            keyframes.append(item.number)
    header, video, start = recording.header, recording.header.video, recording.start
    return {
        "path": str(recording.path),
        "width": video.size.width,
        "height": video.size.height,
        "fps": float(video.fps),
        "range": "full" if video.full_range else "limited",
        "matrix": "bt709" if video.bt709 else "bt601",
        "model_id": None if header.model_id is None else format_model_id(header.model_id),
        "q": None if header.bitrate else header.q,
        "target_bitrate": header.bitrate or None,
        "gop": header.gop.length,
        "bands": header.bands,
        "start": start.isoformat(timespec="milliseconds") if start else None,
        "seconds": float(frame_count / video.fps),
        "frames": frame_count,
        "dropped": drop_count,
        "recovery_frames": recovery_count,
        "keyframes": keyframes,
        "bytes": recording.bytes,
        "bitrate": round(video.bitrate(recording.bytes, frame_count)),
        "damage": [
            {"cause": d.cause, "offset": d.offset, "bytes": d.length, "frame": d.frame, "frames": d.frames}
            for d in damage
        ],
    }, damage


def main(arguments: Namespace) -> None:
    with DatedSegmentReader(arguments.input) as recording:
        fields, damage = _scan_recording(recording)
        start = recording.start
    keyframes = fields["keyframes"]
    indices = ", ".join(map(str, keyframes[:MAX_KEYFRAMES])) + ", ..." * (len(keyframes) > MAX_KEYFRAMES)
    rows = {
        "file": fields["path"],
        "start": f"{start.astimezone():%Y-%m-%d %H:%M:%S %Z}" if start else "unknown",
        "length": "{seconds:.2f} s: {frames} frames, {dropped} of them dropped".format_map(fields),
        "picture": "{width}x{height} at {fps:.4g} fps, {matrix}, {range} range".format_map(fields),
        "keyframes": f"{len(keyframes)}, at {indices}" if keyframes else 0,
        "model": f"{fields['model_id'] or 'unknown (written by another encoder)'}, bands {fields['bands']}",
        "quality": format_quality(fields["q"], fields["target_bitrate"]),
        "size": f"{format_amount(fields['bytes'], 'B')} at {format_amount(fields['bitrate'], 'bit/s')}",
        "damage": "\n           ".join(map(str, damage)) or "none",
    }
    print_result(arguments.json, fields, format_table(rows.items()))
    if damage:
        raise FormatError(describe_damage(recording.path, damage))
