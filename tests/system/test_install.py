"""Installs the package as users do, and records outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from support.common import ROOT, read_video

pytestmark = pytest.mark.install


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_records_and_decodes(request, kind, tmp_path, start_daemon):
    get_fixture = request.getfixturevalue
    requirement = get_fixture("wheel") if kind == "wheel" else f"git+{get_fixture('repository').as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", requirement], check=True)
    mlvcd = tmp_path / "venv/bin/mlvcd"

    daemon = start_daemon(program=[mlvcd], cwd=tmp_path)
    assert daemon.wait_for_frames(20)["compiled"]
    daemon.stop()
    subprocess.run([mlvcd, "decode", daemon.list_segments()[0], "out.mp4"], cwd=tmp_path, check=True)
    assert len(read_video(tmp_path / "out.mp4")) >= 20
    legacy_file = shutil.copy(ROOT / "tests/data/three-bands.mlvc", tmp_path)
    subprocess.run([mlvcd, "decode", legacy_file, "earlier.mp4"], cwd=tmp_path, check=True)
    train_result = subprocess.run(
        [mlvcd, "model", "train", ".", "--name=a"], cwd=tmp_path, capture_output=True, text=True
    )
    assert 'pip install ".[train]"' in train_result.stderr
    bench = subprocess.check_output(
        [mlvcd, "bench", "--size", "64x64", "--frames", "10"], cwd=tmp_path, text=True
    )
    assert "no cc" not in bench
