"""The training loop, with checkpoints in a work directory so that it can be interrupted and resumed."""

import json
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlvcd.errors import ModelError, UsageError, describe_error
from mlvcd.model.graph import Arrays
from mlvcd.tools.training.trainer import Trainer
from mlvcd.util.atomic_file import write_atomically

CHECKPOINT_NAME, CHECKPOINT_INTERVAL_SECONDS = "checkpoint.pt", 60


def select_device(requested: str) -> str:
    if requested == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: PyTorch finds no CUDA device; omit --device to train on the CPU")
    return "cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class TrainingBudget:
    """The total length of a run, across resumptions. `steps` takes precedence over `minutes`."""

    minutes: float
    steps: int | None

    def compute_progress(self, elapsed_seconds: float, step_count: int) -> float:
        return step_count / self.steps if self.steps else elapsed_seconds / (60 * self.minutes)


class TrainingRun:
    def __init__(self, directory: Path, settings: dict[str, Any]) -> None:
        """Load the checkpoint in `directory`, if any. It must have been saved with the same `settings`."""
        self.directory, self._path = directory, directory / CHECKPOINT_NAME
        self._settings = json.loads(json.dumps(settings))
        self.elapsed_seconds, self._saved_state = 0.0, None
        directory.mkdir(parents=True, exist_ok=True)
        if self._path.exists():
            try:
                saved = torch.load(self._path, "cpu", weights_only=True)
                changed = [key for key in settings if saved["settings"][key] != self._settings[key]]
                self.elapsed_seconds, self._saved_state = float(saved["seconds"]), saved["trainer"]
            except (EOFError, LookupError, OSError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
                cause = describe_error(error).partition(".")[0]
                raise ModelError(f"{self._path} is damaged ({cause}); delete it to restart") from None
            if changed:
                raise UsageError(f"the run in {directory} has a different {changed[0]}; use another --work")
        elif any(not path.name.startswith(".") for path in directory.iterdir()):
            raise UsageError(f"{directory} is not empty; --work must be a new or empty directory")

    def train_model(
        self, trainer: Trainer, budget: TrainingBudget, on_step: Callable[[float, dict[str, float]], object]
    ) -> None:
        """`on_step` gets the progress, from 0 to 1, and the losses of the step."""
        if self._saved_state:
            trainer.load_state_dict(self._saved_state)
        start_time, next_save_seconds = time.monotonic() - self.elapsed_seconds, 0.0
        try:
            while trainer.is_enabled:
                if (progress := budget.compute_progress(self.elapsed_seconds, trainer.step_count)) >= 1:
                    break
                if self.elapsed_seconds >= next_save_seconds:
                    self._save_checkpoint(trainer)
                    next_save_seconds = self.elapsed_seconds + CHECKPOINT_INTERVAL_SECONDS
                on_step(progress, {name: float(loss) for name, loss in trainer.run_step(progress).items()})
                self.elapsed_seconds = time.monotonic() - start_time
        except KeyboardInterrupt, SystemExit:
            self._save_checkpoint(trainer)
            raise
        self._save_checkpoint(trainer)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        if not all(np.isfinite(weight).all() for weight in trainer.export_weights().values()):
            raise ModelError(f"training diverged by step {trainer.step_count}; the last checkpoint is intact")
        saved = {"settings": self._settings, "seconds": self.elapsed_seconds, "trainer": trainer.state_dict()}
        with write_atomically(self._path) as temporary, temporary.open("wb") as file:
            torch.save(saved, file)

    def save_arrays(self, name: str, arrays: Arrays) -> None:
        """Write NAME.npz in the bundled model's format, which `--start` reads."""
        with write_atomically(self.directory / f"{name}.npz") as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
