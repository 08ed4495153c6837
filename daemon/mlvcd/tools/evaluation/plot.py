"""Plots rate-distortion curves."""

from collections.abc import Sequence
from typing import BinaryIO

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from mlvcd.tools.benchmark.quality import METRIC_LABELS, RdCurves


def plot_curves(file: BinaryIO, image_format: str, results: Sequence[tuple[str, RdCurves]]) -> None:
    """Plot one row per (title, curves) pair, and one column per metric."""
    figure = Figure((10, 3.2 * len(results)), dpi=80, layout="constrained")
    rows = figure.subplots(len(results), len(METRIC_LABELS), squeeze=False)
    for row, (title, curves) in zip(rows, results, strict=True):
        for axes, (metric, label) in zip(row, METRIC_LABELS.items(), strict=True):
            for index, (name, curve) in enumerate(curves.items()):
                points = [point.bitrate for point in curve], [getattr(point, metric) for point in curve]
                axes.semilogx(*points, ".--" if index else "o-", linewidth=1 if index else 2.5, label=name)
            axes.set_title(title.encode(errors="replace").decode(), parse_math=False, fontsize=10)
            axes.set(xlabel="bit/s", ylabel=f"{label}, dB")
            axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter())
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.3)
    rows[0, 0].legend()
    figure.savefig(file, format=image_format)
