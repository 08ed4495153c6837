"""Runs the installer's scripts as on a board's image: without Python 3.14, and with a private /opt."""

import hashlib
import json
import os
import platform
import subprocess
import sys
import tarfile
from pathlib import Path

from uv import find_uv_bin

from support.common import ROOT


def create_python_mirror(directory):
    """Packs this interpreter as a download for uv. Returns the variables that make uv use it."""
    assert sys.base_prefix != "/usr", "this needs a relocatable interpreter, such as uv's or conda's"
    archive = directory / "python.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for name in ("bin", "include", "lib"):
            tar.add(Path(sys.base_prefix, name), f"python/{name}", filter=_exclude_unused)
    major, minor, patch = sys.version_info[:3]
    entry = {
        "name": "cpython",
        "arch": {"family": platform.machine(), "variant": None},
        "os": "linux",
        "libc": "gnu",
        "major": major,
        "minor": minor,
        "patch": patch,
        "prerelease": "",
        "variant": None,
        "url": archive.as_uri(),
        "sha256": hashlib.sha256(archive.read_bytes()).hexdigest(),
    }
    key = f"cpython-{major}.{minor}.{patch}-linux-{platform.machine()}-gnu"
    (directory / "downloads.json").write_text(json.dumps({key: entry}))
    return {"UV_PYTHON_DOWNLOADS_JSON_URL": (directory / "downloads.json").as_uri()}


def _exclude_unused(member):
    is_unused = {"__pycache__", "site-packages", "test", "idlelib"} & set(Path(member.name).parts)
    return None if is_unused or member.name.endswith(".a") else member


def create_board_environment(directory):
    """Variables under which only the system's programs and uv are found."""
    (directory / "bin").mkdir(parents=True)
    (directory / "bin/uv").symlink_to(find_uv_bin())
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PY")}
    return inherited | {"PATH": f"{directory}/bin:/usr/bin:/bin", "HOME": str(directory)}


def install_package(opt_directory, package, environment):
    """Runs scripts/install-package with `opt_directory` mounted at /opt. This needs root."""
    opt_directory.mkdir(exist_ok=True)
    script = 'mount --bind "$1" /opt && exec "$2" "$3"'
    arguments = [opt_directory, ROOT / "scripts/install-package", package]
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)
