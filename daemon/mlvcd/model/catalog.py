"""Finds models by name, path or id."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mlvcd.errors import ModelError, UsageError
from mlvcd.model.dash.build import load_bundled_model
from mlvcd.model.package import Model, get_package_name, read_package
from mlvcd.units.formatting import format_model_id

DEFAULT_MODEL = "dash"
PUBLISHED_MODELS = ("mlvc-s", "mlvc", "mlvc-s-perceptual", "mlvc-perceptual")
SHARED_MODELS, MODELS_VARIABLE = Path("/usr/local/share/mlvcd"), "MLVCD_MODELS"
# Holds the decoder of every previously bundled model, so that its recordings stay playable.
LEGACY_MODELS = Path(__file__).with_name("legacy")
MODEL_NAME_PATTERN = re.compile("[a-z0-9][a-z0-9_-]{0,39}")
_FILE_NAME = re.compile(rf"({MODEL_NAME_PATTERN.pattern})-([0-9a-f]{{8}})\.zip")


class InstalledModel(NamedTuple):
    name: str
    id: str
    path: Path


def check_model_name(name: str) -> str:
    if not MODEL_NAME_PATTERN.fullmatch(name) or name == DEFAULT_MODEL:
        raise UsageError(f"invalid --name {name[:50]!r}: use up to 40 of a-z, 0-9, - and _, except dash")
    return name


def _get_search_path() -> list[Path]:
    """Return the search path. Models are installed in its first entry, which for root is system-wide."""
    if override := os.environ.get(MODELS_VARIABLE):
        return [Path(override)]
    user = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "mlvcd")  # noqa: PTH111
    return [SHARED_MODELS] if hasattr(os, "geteuid") and os.geteuid() == 0 else [user, SHARED_MODELS]


def prepare_install_path(model: Model) -> Path:
    """The file name includes the id, so that a new model does not replace an old one of the same name."""
    _get_search_path()[0].mkdir(parents=True, exist_ok=True)
    return _get_search_path()[0] / f"{model.manifest.name}-{format_model_id(model.id)}.zip"


def list_installed_models() -> list[InstalledModel]:
    """List the installed models in search path order, newest first within each directory."""
    found = []
    for directory in filter(os.path.isdir, _get_search_path()):
        for path in sorted(directory.glob("*.zip"), key=lambda path: -path.lstat().st_mtime_ns):
            if match := _FILE_NAME.fullmatch(path.name):
                found.append(InstalledModel(match[1], match[2], path))
    return found


def load_model(name: str) -> Model:
    """Load a bundled or installed model by name, or a package by path."""
    if name == DEFAULT_MODEL:
        return load_bundled_model()
    if path := next((entry.path for entry in list_installed_models() if entry.name == name.lower()), None):
        return read_package(path)
    if name.lower() in PUBLISHED_MODELS:
        raise UsageError(f"the model {name} is not installed; run: mlvcd model fetch {name.lower()}")
    if not Path(name).is_file():
        raise UsageError(f"no model {name!r}; expected a name from `mlvcd model list` or a package path")
    return read_package(Path(name))


def find_model(model_id: int | None, recording: str | os.PathLike[str], name: str | None = None) -> Model:
    """Find `model_id` in the model `name`, the bundled and installed models, or beside `recording`."""
    directory = Path(recording).resolve().parent
    try:
        return _find_by_id(model_id, (directory, directory.parent), name)
    except ModelError as error:
        raise ModelError(f"{recording}: {error}") from None


def _find_by_id(model_id: int | None, directories: Iterable[Path], name: str | None) -> Model:
    model = load_model(name or DEFAULT_MODEL)
    if model_id is None:
        if not model.is_microsoft_model:
            raise ModelError(
                "it is from another MLVC encoder, and does not name its model; give --model mlvc-s or mlvc"
            )
        return model
    if model.id != model_id:
        matches = [entry for entry in list_installed_models() if entry.id == format_model_id(model_id)]
        packages = [entry.path for entry in matches if name in (None, entry.name)]
        if name in (None, DEFAULT_MODEL):
            packages += [parent / get_package_name(model_id) for parent in (LEGACY_MODELS, *directories)]
        model = next((read_package(path) for path in packages if path.is_file()), model)
    if model.id != model_id:
        raise ModelError(
            f"recorded with model {format_model_id(model_id)}, not {model}; "
            f"pass {get_package_name(model_id)} from its store as --model"
        )
    return model
