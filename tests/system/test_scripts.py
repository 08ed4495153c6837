"""How the scripts find or download their interpreter, whatever `python3` is."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.common import ROOT
from support.installer import create_board_environment, create_python_mirror, install_package

pytestmark = pytest.mark.install
INTERPRETER = Path(sys.executable).resolve()


@pytest.fixture
def environment(tmp_path):
    return create_board_environment(tmp_path / "home") | {"UV_PYTHON_DOWNLOADS": "never"}


def create_venv(directory, environment, *flags):
    command = [ROOT / "scripts/create-venv", directory, *flags]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def create_old_venv(directory):
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", directory], check=True)


@pytest.mark.parametrize("link", ["bin/python3.14", "bin/python3", ".pyenv/versions/3.14.1/bin/python"])
def test_an_installed_interpreter_replaces_an_older_environment(tmp_path, environment, link):
    (tmp_path / "home" / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "home" / link).symlink_to(INTERPRETER)
    create_old_venv(tmp_path / "venv")
    result = create_venv(tmp_path / "venv", environment)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "venv/bin/python").resolve() == INTERPRETER
    assert (tmp_path / "venv/bin/pip").exists()


def test_uv_is_installed_if_it_is_missing(tmp_path, environment):
    (tmp_path / "home/bin/uv").unlink()
    result = create_venv(tmp_path / "venv", environment | {"PYTHON": str(INTERPRETER)})
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "venv/bin/uv").exists()


def test_without_an_interpreter_or_a_download_the_error_names_the_version(tmp_path, environment):
    result = create_venv(tmp_path / "venv", environment)
    assert result.returncode == 1
    assert "Python 3.14 is not installed and could not be downloaded" in result.stderr


def test_an_explicit_interpreter_of_another_version_is_refused(tmp_path, environment):
    result = create_venv(tmp_path / "venv", environment | {"PYTHON": "/usr/bin/python3"})
    assert result.returncode == 2
    assert "PYTHON=/usr/bin/python3 is not Python 3.14" in result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a mount namespace")
def test_the_service_gets_no_interpreter_from_a_home_directory(tmp_path, environment):
    del environment["UV_PYTHON_DOWNLOADS"]
    assert create_venv(tmp_path / "first", environment | create_python_mirror(tmp_path)).returncode == 0
    downloaded = (tmp_path / "first/bin/python").resolve().parent.parent
    assert downloaded.is_relative_to(tmp_path / "first-python")
    script = 'mount --bind "$1" /home && PYTHON=/home/bin/python3 exec "$2" "$3" $4'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", downloaded, ROOT / "scripts/create-venv"]
    assert subprocess.run([*command, tmp_path / "user"], env=environment).returncode == 0
    result = subprocess.run(
        [*command, tmp_path / "service", "--for-service"], env=environment, capture_output=True, text=True
    )
    assert "outside /home and /root" in result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a mount namespace")
def test_a_failed_upgrade_restores_the_previous_installation(tmp_path, environment):
    del environment["UV_PYTHON_DOWNLOADS"]
    create_old_venv(tmp_path / "opt/mlvcd")
    (tmp_path / "opt/mlvcd/bin/mlvcd").write_text("previous")
    result = install_package(
        tmp_path / "opt", tmp_path / "mlvcd-1-py3-none-any.whl", environment | create_python_mirror(tmp_path)
    )
    assert "mlvcd-1-py3-none-any.whl" in result.stderr
    assert result.returncode != 0
    assert (tmp_path / "opt/mlvcd/bin/mlvcd").read_text() == "previous"
    assert (tmp_path / "opt/mlvcd/bin/python").resolve() == Path("/usr/bin/python3").resolve()
    assert sorted(path.name for path in (tmp_path / "opt").iterdir()) == ["mlvcd", "mlvcd-python"]
