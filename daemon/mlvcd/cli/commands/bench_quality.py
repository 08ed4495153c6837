"""`mlvcd bench --quality`"""

from argparse import Namespace
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from statistics import mean
from typing import Any

from mlvcd.capture.factory import DEMO_SOURCE
from mlvcd.cli.output import create_progress_bar, format_table, print_result, require_module
from mlvcd.errors import UsageError
from mlvcd.model.catalog import DEFAULT_MODEL, load_model
from mlvcd.tools.benchmark.quality import (
    METRIC_LABELS,
    REFERENCE_CODECS,
    RdCurves,
    compute_bd_rates,
    create_mlvc_codec,
    measure_curves,
)
from mlvcd.tools.evaluation.clips import VideoClip, probe_clips
from mlvcd.units.formatting import format_model_id
from mlvcd.units.limits import DEFAULT_GOP
from mlvcd.util.atomic_file import check_distinct_paths, write_atomically

MAX_CLIPS = 100
PLOT_FORMATS = ("png", "svg", "pdf")
ANCHOR_NAMES = [codec.name for codec in REFERENCE_CODECS]


def format_bd_rate(value: float | None) -> str:
    return "-" if value is None else f"{value:+.1%}"


def _average_bd_rates(values: list[Any]) -> float | None:
    """Return None unless every clip has a BD-rate, because omitting a clip would bias the mean."""
    return None if None in values else mean(values)


def _summarize_results(clips: list[VideoClip], results: list[RdCurves]) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [
        {
            "clip": str(clip.path),
            "size": str(clip.probe_format().size),
            "curves": {name: [point._asdict() for point in curve] for name, curve in curves.items()},
            "bd_rate": {metric: compute_bd_rates(curves, metric) for metric in METRIC_LABELS},
        }
        for clip, curves in zip(clips, results, strict=True)
    ]
    means = {
        metric: {name: _average_bd_rates([r["bd_rate"][metric][name] for r in rows]) for name in ANCHOR_NAMES}
        for metric in METRIC_LABELS
    }
    return {"clips": rows, "mean_bd_rate": means}


def _format_title(row: dict[str, Any]) -> str:
    return f"{Path(row['clip']).name}, {row['size']}"


def _format_summaries(summaries: list[dict[str, Any]]) -> str:
    rows = []
    for metric, label in METRIC_LABELS.items():
        rows.append((f"BD-rate ({label}) against", "".join(f"{name:>16}" for name in ANCHOR_NAMES)))
        for summary in summaries:
            lines = [(_format_title(row), row["bd_rate"]) for row in summary["clips"]]
            for title, rates in lines + [("mean", summary["mean_bd_rate"])] * (len(lines) > 1):
                rows.append(
                    (f"  {title}", "".join(f"{format_bd_rate(x):>16}" for x in rates[metric].values()))
                )
    return f"{format_table(rows)}\n{ANCHOR_NAMES[0]} and {ANCHOR_NAMES[1]} approximate hardware encoders."


def run_quality_benchmark(arguments: Namespace) -> None:
    paths = arguments.quality or [Path(arguments.source)]
    if paths != [Path(DEMO_SOURCE)]:
        paths = [reader.path for reader in probe_clips(paths, MAX_CLIPS) if reader.frame_count > 1]
    groups = [[VideoClip(path, size) for path in paths] for size in arguments.size or [None]]
    for clip in chain(*groups):  # fail before encoding if a clip cannot be opened
        clip.probe_format()
    name, gop = arguments.model or DEFAULT_MODEL, DEFAULT_GOP if arguments.gop is None else arguments.gop
    model, frame_count = load_model(name), arguments.frames
    codecs = [
        create_mlvc_codec(name, model.manifest.name, arguments.backend, arguments.bands),
        *REFERENCE_CODECS,
    ]
    with ExitStack() as stack:
        if arguments.plot:
            if (image_format := arguments.plot.suffix[1:].lower()) not in PLOT_FORMATS:
                raise UsageError(f"--plot {arguments.plot} must end in .png, .svg or .pdf")
            require_module("matplotlib", "plot")
            for path in paths:
                check_distinct_paths(path, arguments.plot)
            plot_file = stack.enter_context(stack.enter_context(write_atomically(arguments.plot)).open("wb"))
        file_count = len(groups) * len(paths) * sum(len(codec.settings) for codec in codecs)
        with create_progress_bar("encoding", file_count, "files") as bar:
            results = [[measure_curves(c, codecs, frame_count, gop, bar.update) for c in g] for g in groups]
        summaries = list(map(_summarize_results, groups, results, strict=True))
        fields = {"model": format_model_id(model.id), "frames": frame_count, "gop": gop, "sizes": summaries}
        print_result(arguments.json, fields, _format_summaries(summaries))
        if arguments.plot:
            from mlvcd.tools.evaluation.plot import plot_curves

            titles = [_format_title(row) for summary in summaries for row in summary["clips"]]
            plot_curves(plot_file, image_format, list(zip(titles, chain(*results), strict=True)))
