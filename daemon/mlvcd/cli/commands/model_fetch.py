"""`mlvcd model fetch`"""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from mlvcd.cli.commands.model_import import install_model
from mlvcd.cli.output import create_progress_bar
from mlvcd.errors import ModelError, UsageError
from mlvcd.tools.download import download_file
from mlvcd.tools.importers.dispatch import import_model
from mlvcd.tools.importers.published import BASE_URL, PUBLISHED_CHECKPOINTS
from mlvcd.tools.importers.round_trip import MIN_PSNR_DB, measure_round_trip_psnr


def main(arguments: Namespace) -> None:
    name, url = arguments.name.lower(), arguments.url or BASE_URL
    if name not in PUBLISHED_CHECKPOINTS:
        raise UsageError(f"unknown model {arguments.name!r}; choose from {', '.join(PUBLISHED_CHECKPOINTS)}")
    file_name, sha256 = PUBLISHED_CHECKPOINTS[name]
    url = url if url.partition("?")[0].endswith(".ckpt") else f"{url.rstrip('/')}/{file_name}"
    with TemporaryDirectory(prefix="mlvcd-") as directory:
        path = Path(directory, file_name)
        with create_progress_bar("downloading", None, "bytes") as bar:

            def update_progress(received_bytes: int, expected_bytes: int | None) -> None:
                bar.total = expected_bytes
                bar.update(received_bytes - bar.n)

            download_file(url, arguments.sha256 or sha256, path, update_progress, "mlvcd model import")
        model = import_model([path], name, None)
    if not (psnr_db := measure_round_trip_psnr(model)) >= MIN_PSNR_DB:  # also rejects NaN
        raise ModelError(
            f"{name} was not installed: its self-test gives {psnr_db:.1f} dB, below {MIN_PSNR_DB}"
        )
    install_model(model, psnr_db, arguments.json)
