"""An arm64 root for qemu-user, laid out as a board would be, with mlvcd cross-built into it.

It is Debian 12, whose Python 3.11 serves the vendor's package, with conda-forge's Python 3.14 in /opt.
"""

import hashlib
import os
import shutil
import subprocess
import sys

import pytest

from mlvcd.inference.npu.environment import LITE_ENVIRONMENT
from mlvcd.tools.npu_compiler.runtime_installer import install_runtime
from support.fake_npu import build_library

TOOLS = ["aarch64-linux-gnu-gcc", "micromamba", "mmdebstrap", "qemu-aarch64"]
PREFIX = "opt/python"
PLATFORMS = ["linux_aarch64", "manylinux2014_aarch64", *(f"manylinux_2_{n}_aarch64" for n in range(17, 37))]
# A Cortex-A76. ONNX Runtime crashes on the description of another kind of processor.
CPUINFO_ENTRY = """processor\t: {}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 0

"""
PIP = [sys.executable, "-m", "pip", "-q"]


def create_root(root):
    packages = "--include=python3.11,libstdc++6"
    subprocess.run(
        ["mmdebstrap", "--quiet", "--variant=extract", "--arch=arm64", packages, "bookworm", root], check=True
    )
    # Links to absolute paths would lead out of the root.
    for link in [path for path in root.rglob("*") if path.is_symlink() and path.readlink().is_absolute()]:
        target = root / link.readlink().relative_to("/")
        link.unlink()
        link.symlink_to(target)
    files = {
        "proc/device-tree/compatible": "rockchip,rk3588\0",
        "proc/cpuinfo": "".join(CPUINFO_ENTRY.format(number) for number in range(os.cpu_count())),
        "dev/dri/renderD129": "",
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    options = ["--quiet", "--yes", "--no-pyc", "--platform=linux-aarch64", "--channel=conda-forge"]
    subprocess.run(
        ["micromamba", "create", *options, "--prefix", root / PREFIX, "python=3.14.*=*_cp314"], check=True
    )


def wrap_interpreter(root, interpreter):
    """Returns a script that runs it. -0 makes the script sys.executable, so children are emulated too."""
    script, qemu = interpreter.with_name("emulated-python"), shutil.which("qemu-aarch64")
    script.write_text(f'#!/bin/sh\nexec {qemu} -cpu cortex-a76 -L {root} -0 "$0" {interpreter} "$@"\n')
    script.chmod(0o755)
    return script


def build_wheel(root, repository, directory):
    cross = {
        "CC": "aarch64-linux-gnu-gcc",
        "LDSHARED": "aarch64-linux-gnu-gcc -shared",
        "CFLAGS": f"-O2 -I{root / PREFIX}/include/python3.14",
        "SETUPTOOLS_EXT_SUFFIX": ".cpython-314-aarch64-linux-gnu.so",
    }
    source = shutil.copytree(repository, directory / "source", ignore=shutil.ignore_patterns("build"))
    platform = "--config-settings=--build-option=--plat-name=linux_aarch64"
    subprocess.run(
        [*PIP, "wheel", "--no-deps", platform, "-w", directory, source], env=os.environ | cross, check=True
    )
    (wheel,) = directory.glob("*.whl")
    return wheel


def install_wheel(root, wheel):
    library = root / PREFIX / "lib/python3.14"
    subprocess.run(
        [sys.executable, "-m", "compileall", "-qq", "-j0", "-x", "site-packages", library], check=True
    )
    packages = library / "site-packages"
    options = ["--only-binary=:all:", "--target", packages, *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([*PIP, "install", *options, wheel], check=True)


def run_setup(directory, image_python):
    """The work of `mlvcd setup`, into `directory`/cache, with `image_python` as the only interpreter."""
    library = build_library(directory, "aarch64-linux-gnu-gcc")
    (directory / "bin").mkdir()
    (directory / "bin/python3").symlink_to(image_python)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLVCD_CACHE", str(directory / "cache"))
        patch.setenv("PATH", str(directory / "bin"))
        patch.delenv("PYENV_ROOT", raising=False)
        install_runtime(library.as_uri(), hashlib.sha256(library.read_bytes()).hexdigest())
        LITE_ENVIRONMENT.install(print)
