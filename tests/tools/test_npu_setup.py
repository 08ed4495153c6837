"""`mlvcd setup`: the private copy of the runtime, and the interpreter for the vendor's packages."""

import hashlib
import json
import platform
from dataclasses import replace
from pathlib import Path

import pytest

from mlvcd.errors import BackendError
from mlvcd.inference.npu import environment, librknnrt
from mlvcd.inference.npu.environment import COMPILER_ENVIRONMENT, LITE_ENVIRONMENT, VendorEnvironment


@pytest.fixture
def setup_command(fake_npu, fake_librknnrt, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.delenv("MLVCD_LIBRKNNRT")
    sha256 = hashlib.sha256(fake_librknnrt.read_bytes()).hexdigest()
    return f"setup --json --runtime {fake_librknnrt} --sha256 {sha256}"


def test_the_private_runtime_is_loaded_and_an_intact_copy_is_kept(
    mlvcd, fake_npu, fake_librknnrt, setup_command
):
    status, output, _ = mlvcd(setup_command)
    assert status == 0
    assert json.loads(output) == {
        "runtime": f"{fake_npu.cache}/librknnrt.so",
        "lite": f"{fake_npu.cache}/lite",
    }
    assert librknnrt.get_library_path() == fake_npu.cache / "librknnrt.so"
    assert librknnrt.read_library_version(librknnrt.get_library_path()) == (2, 5, 0)
    assert mlvcd(setup_command.replace(str(fake_librknnrt), "missing.so"))[0] == 0


def test_a_runtime_with_another_hash_is_refused_and_the_installed_one_stays(
    mlvcd, fake_npu, fake_librknnrt, setup_command
):
    mlvcd(setup_command)
    status, _, errors = mlvcd("setup --runtime clip.mkv")
    assert status == 1
    assert (
        f"has the SHA-256 {hashlib.sha256(Path('clip.mkv').read_bytes()).hexdigest()}, not 4b6cc575" in errors
    )
    assert (fake_npu.cache / "librknnrt.so").read_bytes() == fake_librknnrt.read_bytes()


def test_setup_refuses_another_architecture(mlvcd, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    status, _, errors = mlvcd("setup")
    assert status == 1
    assert "needs Linux on aarch64, not linux on x86_64" in errors


def test_an_environment_with_other_requirements_is_not_used(fake_npu):
    assert LITE_ENVIRONMENT.find_python() == fake_npu.cache / "lite/bin/python"
    assert replace(LITE_ENVIRONMENT, dependencies=["numpy"]).find_python() is None


@pytest.mark.parametrize(
    ("vendor_environment", "installed", "expected"),
    [
        (LITE_ENVIRONMENT, {"3.15.1": "/a", "3.10.2": "/b", "3.11.2": "/c"}, "/c"),
        (LITE_ENVIRONMENT, {"3.12.1": "/root/python", "3.10.2": "/b"}, "/b"),
        (LITE_ENVIRONMENT, {"3.12.1": "/home/pi/python", "3.13.5": "/a"}, "cpython@3.12"),
        (COMPILER_ENVIRONMENT, {"3.12.1": "/root/python", "3.10.2": "/b"}, "/root/python"),
    ],
)
def test_the_interpreter_is_supported_and_visible_to_its_user(
    monkeypatch, vendor_environment, installed, expected
):
    listing = [
        {"key": f"cpython-{version}-linux-aarch64-gnu", "variant": "default", "path": path}
        for version, path in installed.items()
    ]
    monkeypatch.setattr(VendorEnvironment, "_run_uv", lambda *_: json.dumps(listing))
    assert vendor_environment._select_interpreter(environment.SHARED_CACHE) == expected


def test_without_an_interpreter_the_error_names_the_versions_and_leaves_no_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PYENV_ROOT", raising=False)
    for name, value in {"PATH": tmp_path, "MLVCD_CACHE": tmp_path, "UV_PYTHON_DOWNLOADS": "never"}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(
        BackendError, match=r"cannot install rknn-toolkit2, which needs Python 3\.10 to 3\.12: "
    ):
        COMPILER_ENVIRONMENT.install(print)
    assert COMPILER_ENVIRONMENT.find_python() is None
