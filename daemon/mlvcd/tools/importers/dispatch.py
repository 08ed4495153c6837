"""Detects the format of each input file, and combines the files into one model."""

import tarfile
from dataclasses import replace
from pathlib import Path

from mlvcd.errors import ModelError, UsageError
from mlvcd.model.catalog import load_model
from mlvcd.model.mlvc.build import convert_checkpoint, replace_tables
from mlvcd.model.mlvc.tables import split_tables
from mlvcd.model.package import Model, is_package, read_package
from mlvcd.tools.importers.checkpoint import read_checkpoint
from mlvcd.tools.importers.onnx_export import import_onnx_export
from mlvcd.tools.importers.table_files import RKVC_MAGIC, read_tables

RKVC_TABLE_FILES = ("gaussian.bin", "bitest.bin")


def _has_magic(path: Path, *prefixes: bytes) -> bool:
    if not path.is_file():
        path.stat()  # raises if the path does not exist
        return False
    with path.open("rb") as file:
        return file.read(64).startswith(prefixes)


def _import_weights(path: Path, name: str | None) -> Model:
    suffix = "-perceptual" * ("perceptual" in "/".join(path.resolve().parts[-3 if path.is_dir() else -1 :]))
    if _has_magic(path, b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull` to download the file")
    if is_package(path):
        return read_package(path)
    try:
        if path.is_dir() or (path.is_file() and not _has_magic(path, b"PK") and tarfile.is_tarfile(path)):
            return import_onnx_export(path, name, suffix)
        if not _has_magic(path, b"PK", b"\x80"):
            raise ModelError("not a checkpoint, ONNX directory, bundle, model package or table file")
        return convert_checkpoint(read_checkpoint(path), name, suffix)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def import_model(paths: list[Path], name: str | None, base_model: str | None) -> Model:
    """Table files in `paths` replace the tables of the weights in `paths`, or those of `base_model`."""
    files: list[Path] = []
    for path in paths:
        rkvc_files = [path / file for file in RKVC_TABLE_FILES if (path / file).is_file()]
        files += rkvc_files if rkvc_files and not any(path.glob("MLVCEncoder*.onnx")) else [path]
    table_files = [path for path in files if _has_magic(path, RKVC_MAGIC) or path.suffix == ".json"]
    weight_files = [path for path in files if path not in table_files]
    if len(weight_files) + bool(base_model) != 1:
        raise UsageError("specify one checkpoint, ONNX directory or bundle, or only table files and --model")
    model = load_model(base_model) if base_model else _import_weights(weight_files[0], name)
    if tables := dict(map(read_tables, table_files)):
        if not model.is_microsoft_model:
            raise UsageError(f"table files apply only to MLVC and MLVC-S, not to {model}")
        gaussian, z = split_tables(model.table_arrays)
        model = replace_tables(model, tables.get("gaussian", gaussian), tables.get("z", z))
    return replace(model, manifest=replace(model.manifest, name=name)) if name else model
