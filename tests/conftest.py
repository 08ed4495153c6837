import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

import mlvcd.codec
from mlvcd import cli
from mlvcd.model.catalog import load_model
from support.common import (
    MLVCD_COMMAND,
    ROOT,
    SIZE,
    DaemonProcess,
    render_demo_pictures,
    write_mlvc,
    write_video,
)
from support.footage import record_trips
from support.npu_fixtures import fake_librknnrt, fake_npu, simulated_npu, toolkit  # noqa: F401


def pytest_sessionstart(session):
    """Native integers behave differently when interpreted, so the tests require the compiled codec."""
    if not mlvcd.codec.is_compiled():
        pytest.exit("the codec is not compiled; run scripts/test", 2)
    # Disable a real NPU, so that only the tests that request one use it.
    os.environ["MLVCD_LIBRKNNRT"] = "no-librknnrt.so"
    os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="mlvcd")  # for the device key
    os.environ["MLVCD_MODELS"] = os.environ["XDG_STATE_HOME"] + "/no-models"
    session.config.add_cleanup(partial(shutil.rmtree, os.environ["XDG_STATE_HOME"]))
    # A shell starts a background job with SIGINT ignored, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    directory = Path(mlvcd.codec.__file__).parent
    build_time = max(path.stat().st_mtime for path in directory.glob("*.so"))
    if directory.is_relative_to(session.config.rootpath / "daemon") and any(
        path.stat().st_mtime > build_time for path in directory.glob("*.py")
    ):
        pytest.exit("the compiled codec is older than its source; run scripts/test", 2)


@pytest.fixture(scope="session")
def model():
    return load_model("dash")


@pytest.fixture(scope="session")
def data():
    """The conformance data; see docs/development.md."""
    if "MLVCD_TEST_DATA" not in os.environ:
        pytest.skip("MLVCD_TEST_DATA is not set")
    return Path(os.environ["MLVCD_TEST_DATA"])


@pytest.fixture(scope="session")
def pictures():
    return render_demo_pictures(SIZE, 30)


@pytest.fixture(scope="session")
def clip(tmp_path_factory, pictures):
    """30 lossless frames at 30 fps."""
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mkv", pictures)


@pytest.fixture(scope="session")
def recorded(tmp_path_factory, pictures):
    """The bytes of an .mlvc file of 30 frames, with keyframes at 0, 10 and 20."""
    return write_mlvc(tmp_path_factory.mktemp("recorded") / "good.mlvc", pictures, gop=10).read_bytes()


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A new git repository with the working tree's tracked and unignored files."""
    directory = tmp_path_factory.mktemp("repository")
    list_command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(list_command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-q", "--no-gpg-sign", "-m", "Snapshot"]):
        subprocess.run([*git, *command], check=True)
    return directory


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", directory, repository], check=True
    )
    (path,) = directory.iterdir()
    return path


@pytest.fixture(name="mlvcd")
def create_cli_runner(tmp_path, monkeypatch, capfd, clip, recorded):
    """Run a command line in a directory with clip.mkv and good.mlvc. Returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    Path("clip.mkv").write_bytes(clip.read_bytes())
    Path("good.mlvc").write_bytes(recorded)
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda line: (cli.main(shlex.split(line)), *capfd.readouterr())
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def zone(monkeypatch):
    """Set the Central European time zone for this process and its children."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture(scope="session")
def trips(tmp_path_factory, model):
    return record_trips(tmp_path_factory.mktemp("trips"), model)


@pytest.fixture
def card(trips, tmp_path):
    """A copy of the store that the `trips` fixture records."""
    return shutil.copytree(trips, tmp_path / "card")


@pytest.fixture
def start_server(socket_path):
    started = []

    def start_process(store, *flags, program=MLVCD_COMMAND):
        command = [*program, "serve", store, "--listen=0", f"--socket={socket_path}", *flags]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1].stdout.readline().strip()

    yield start_process
    for server in started:
        server.terminate()
        assert server.communicate(timeout=60)[1] == ""
        assert server.returncode == 0


@pytest.fixture
def socket_path():
    """A path within the length limit of Unix sockets."""
    directory = Path(tempfile.mkdtemp(prefix="mlvcd"))
    yield directory / "control.sock"
    shutil.rmtree(directory)


@pytest.fixture
def start_daemon(tmp_path, socket_path):
    started = []

    def start_process(*arguments, **options):
        started.append(DaemonProcess(tmp_path, socket_path, *arguments, **options))
        return started[-1]

    yield start_process
    for daemon in started:
        daemon.process.kill()
        daemon.process.wait()
