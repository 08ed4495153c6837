"""Installs mlvcd's private copy of librknnrt.so. On some images the system's copy belongs to a package."""

import hashlib
from contextlib import suppress
from pathlib import Path

from mlvcd.inference.npu.builds import get_cache_directories
from mlvcd.inference.npu.environment import TOOLKIT_VERSION
from mlvcd.inference.npu.librknnrt import LIBRARY_NAME
from mlvcd.tools.download import download_file
from mlvcd.util.atomic_file import write_atomically

RUNTIME_URL = (
    f"https://github.com/airockchip/rknn-toolkit2/raw/v{TOOLKIT_VERSION}"
    f"/rknpu2/runtime/Linux/librknn_api/aarch64/{LIBRARY_NAME}"
)
RUNTIME_SHA256 = "4b6cc575bedf8952b13db4b1190fa3b3d2ac213f00be774ff6ccd19d651970c0"


def install_runtime(url: str, sha256: str) -> Path:
    """Copy `url` into the cache, unless the copy there has this `sha256`. A mismatch changes nothing."""
    path = get_cache_directories()[0].absolute() / LIBRARY_NAME
    with suppress(FileNotFoundError):
        if hashlib.sha256(path.read_bytes()).hexdigest() == sha256.strip().lower():
            return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        download_file(url, sha256, temporary_path, lambda *_: None, "mlvcd setup --runtime FILE")
    return path
