"""`mlvcd model import`"""

from argparse import Namespace
from pathlib import Path

from mlvcd.cli.output import print_result
from mlvcd.model.catalog import check_model_name, prepare_install_path
from mlvcd.model.package import Model, pack_model
from mlvcd.tools.importers.dispatch import import_model
from mlvcd.tools.importers.round_trip import MIN_PSNR_DB, measure_round_trip_psnr
from mlvcd.units.formatting import format_model_id
from mlvcd.util.atomic_file import write_atomically


def write_package(model: Model, path: Path) -> Path:
    with write_atomically(path) as temporary:
        temporary.write_bytes(pack_model(model))
    return path


def install_model(model: Model, psnr_db: float | None, as_json: bool) -> None:
    path = write_package(model, prepare_install_path(model))
    fields = {"name": model.manifest.name, "id": format_model_id(model.id), "path": str(path)}
    result = "the model has no encoder" if psnr_db is None else f"the round-trip PSNR is {psnr_db:.1f} dB"
    warning = ", which is too low for recording" * (psnr_db is not None and psnr_db < MIN_PSNR_DB)
    text = f"installed {model} as {path}; {result}{warning}"
    print_result(as_json, {**fields, "psnr": psnr_db and round(psnr_db, 2)}, text)


def main(arguments: Namespace) -> None:
    name = arguments.name and check_model_name(arguments.name)
    model = import_model(arguments.paths, name, arguments.model)
    check_model_name(model.manifest.name)
    install_model(model, measure_round_trip_psnr(model) if model.encoder_graph else None, arguments.json)
