"""`mlvcd model train`"""

import sys
import time
from argparse import Namespace
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING

from mlvcd.cli.commands.bench_quality import format_bd_rate
from mlvcd.cli.commands.model_import import write_package
from mlvcd.cli.output import create_progress_bar, format_table, print_result, require_module
from mlvcd.errors import ModelError
from mlvcd.model.catalog import DEFAULT_MODEL, check_model_name, prepare_install_path
from mlvcd.model.dash.build import (
    build_dash_model,
    load_bundled_model,
    read_bundled_arrays,
    read_trained_arrays,
)
from mlvcd.tools.benchmark.quality import (
    REFERENCE_CODECS,
    compute_bd_rates,
    create_mlvc_codec,
    measure_curves,
)
from mlvcd.tools.evaluation.clips import VideoClip, probe_clips
from mlvcd.tools.training.dataset import hold_out_files, hold_out_tails, plan_shots, read_shots
from mlvcd.tools.training.tables import count_symbols, fit_tables
from mlvcd.units.formatting import format_duration, format_model_id
from mlvcd.units.limits import DEFAULT_GOP

if TYPE_CHECKING:
    from mlvcd.tools.training.run import TrainingBudget, TrainingRun
    from mlvcd.tools.training.trainer import Trainer

MIN_HISTOGRAM_SHOTS, MAX_SHOT_REPEATS = 60, 4
DRIFT_FRAMES = 300
LOG_INTERVAL_SECONDS = 60


def _train_with_progress(run: TrainingRun, trainer: Trainer, budget: TrainingBudget) -> None:
    means: dict[str, float] = {}
    last_log_time = time.monotonic()

    def update_progress(fraction: float, losses: dict[str, float]) -> None:
        nonlocal last_log_time
        means.update({name: 0.98 * means.get(name, loss) + 0.02 * loss for name, loss in losses.items()})
        text = ", ".join([f"step {trainer.step_count}", *(f"{k} loss {x:.3f}" for k, x in means.items())])
        bar.set_postfix_str(text, refresh=False)
        bar.update(int(1000 * fraction) - bar.n)
        if bar.disable and time.monotonic() > last_log_time + LOG_INTERVAL_SECONDS:
            print(f"training: {fraction:.0%}, {text}", file=sys.stderr)
            last_log_time = time.monotonic()

    if run.elapsed_seconds:
        print(f"resuming after {format_duration(run.elapsed_seconds)}", file=sys.stderr)
    with create_progress_bar("training", 1000) as bar:
        bar.bar_format = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        run.train_model(trainer, budget, update_progress)


def _compare_models(
    clips: list[VideoClip], frame_count: int, packages: dict[str, Path]
) -> list[dict[str, float | None]]:
    """For each clip, return the first package's BD-rate against the other packages and against x264."""
    codecs = [*(create_mlvc_codec(str(path), name) for name, path in packages.items()), REFERENCE_CODECS[0]]
    with create_progress_bar(
        "comparing", len(clips) * sum(len(codec.settings) for codec in codecs), "files"
    ) as bar:
        results = [measure_curves(clip, codecs, frame_count, DEFAULT_GOP, bar.update) for clip in clips]
    return [compute_bd_rates(curves, "psnr") for curves in results]


def main(arguments: Namespace) -> None:
    name = check_model_name(arguments.name)
    require_module("torch", "train")
    from mlvcd.tools.training.drift import MAX_DRIFT_DB, measure_drift_db
    from mlvcd.tools.training.run import TrainingBudget, TrainingRun, select_device
    from mlvcd.tools.training.trainer import Trainer, select_hyperparameters

    device, manifest = select_device(arguments.device), replace(load_bundled_model().manifest, name=name)
    hparams = select_hyperparameters(device, arguments.only)
    weights = (
        read_trained_arrays(arguments.start, "weights") if arguments.start else read_bundled_arrays("weights")
    )
    base = (
        build_dash_model(manifest, weights, read_trained_arrays(arguments.start, "tables"))
        if arguments.start
        else load_bundled_model()
    )

    readers = probe_clips(arguments.footage)
    if arguments.held_out:
        readers, clips = hold_out_files(readers, probe_clips(arguments.held_out), arguments.size)
    else:
        readers, clips = hold_out_tails(readers, arguments.size)
    specs = plan_shots(readers, arguments.size, hparams.crop_size)
    # The keys and values of `settings` are part of the checkpoint format.
    files = [(reader.path.name, reader.size, reader.frame_count, reader.can_seek) for reader in readers]
    settings = {
        "footage": files,
        "start": base.id,
        "size": arguments.size,
        "choice of --only": arguments.only,
    }
    run = TrainingRun(arguments.work or Path(f"{name}.training"), settings)
    with create_progress_bar("reading", len(specs), "shots") as bar:
        shots = read_shots(specs, bar.update)

    trainer = Trainer(weights, manifest.q_shift, shots, hparams, device)
    _train_with_progress(run, trainer, TrainingBudget(arguments.minutes, arguments.steps))
    weights, video_shots = trainer.export_weights(), [shot for shot in shots if len(shot.y) > 1]
    shot_count = max(len(video_shots), min(MIN_HISTOGRAM_SHOTS, MAX_SHOT_REPEATS * len(video_shots)))
    unfitted = build_dash_model(manifest, weights, base.table_arrays)
    with create_progress_bar("counting", shot_count, "shots") as bar:
        histogram = count_symbols(unfitted, list(islice(cycle(video_shots), shot_count)), bar.update)
    model = build_dash_model(manifest, weights, fit_tables(unfitted, histogram))
    run.save_arrays("weights", weights)
    run.save_arrays("tables", model.table_arrays)
    if (
        drift_db := measure_drift_db(weights, model.get_quality_offsets(), video_shots, DRIFT_FRAMES)
    ) > MAX_DRIFT_DB:
        raise ModelError(f"the new model drifts by {drift_db:.2f} dB between devices; use --only filter")

    packages = {
        "new": write_package(model, run.directory / "model.zip"),
        "start": write_package(base, run.directory / "start.zip"),
    }
    results = _compare_models(clips, arguments.frames, packages)
    packages["start"].unlink()
    base_rates = [rates["start"] for rates in results if rates["start"] is not None]
    is_better = bool(base_rates) and mean(base_rates) < 0
    path = write_package(model, prepare_install_path(model)) if is_better else packages["new"]

    base_name, held_out = "--start" if arguments.start else DEFAULT_MODEL, []
    rows = [("BD-rate (PSNR) against", f"{base_name:>10}{REFERENCE_CODECS[0].name:>16}")]
    for (clip_path, size, start), rates in zip(clips, results, strict=True):
        held_out.append({"clip": str(clip_path), "first_frame": start, "size": str(size), "bd_rate": rates})
        base_rate, x264_rate = map(format_bd_rate, rates.values())
        rows.append((f"{clip_path.name} from frame {start}, {size}", f"{base_rate:>10}{x264_rate:>16}"))
    outcome = f"installed {model} as {path}" if is_better else f"{path} is no better, so it was not installed"
    fields = {"name": name, "id": format_model_id(model.id), "path": str(path), "installed": is_better}
    fields |= {"device": device, "steps": trainer.step_count, "drift_db": round(drift_db, 4)}
    print_result(arguments.json, {**fields, "held_out": held_out}, f"{format_table(rows)}\n{outcome}")
