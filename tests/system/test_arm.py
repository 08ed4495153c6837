"""The aarch64 wheel under qemu-user, with the real rknn-toolkit-lite2 and the bundled builds."""

import shutil
import subprocess
import zipfile

import pytest

from mlvcd import Reader
from mlvcd.capture.demo import DemoScene
from mlvcd.capture.source import CaptureOptions
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.units.size import Size
from support import arm_root
from support.common import SIZE, mark_long
from support.fake_npu import fail_job_partway

pytestmark = pytest.mark.arm


@pytest.fixture(scope="module")
def installation(repository, tmp_path_factory):
    missing = [tool for tool in arm_root.TOOLS if not shutil.which(tool)]
    assert not missing, f"install {missing}; see docs/development.md"
    directory = tmp_path_factory.mktemp("arm")
    root = directory / "root"
    arm_root.create_root(root)
    wheel = arm_root.build_wheel(root, repository, directory)
    arm_root.install_wheel(root, wheel)
    arm_root.run_setup(directory, arm_root.wrap_interpreter(root, root / "usr/bin/python3.11"))
    yield (
        wheel,
        arm_root.wrap_interpreter(root, root / arm_root.PREFIX / "bin/python3.14"),
        directory / "cache",
    )
    shutil.rmtree(directory)


def test_the_wheel_holds_code_for_aarch64(installation):
    wheel, *_ = installation
    assert wheel.name.endswith("-cp314-cp314-linux_aarch64.whl")
    with zipfile.ZipFile(wheel) as files:
        machines = {files.read(name)[18:20] for name in files.namelist() if name.endswith(".so")}
    assert machines == {b"\xb7\0"}


@pytest.fixture
def arm_npu(installation, fake_npu, monkeypatch):
    """The fake NPU, with the aarch64 runtime and the real rknn-toolkit-lite2 in its cache."""
    monkeypatch.delenv("MLVCD_LIBRKNNRT")
    shutil.rmtree(fake_npu.cache / "lite")
    for name in ("lite", "librknnrt.so"):
        (fake_npu.cache / name).symlink_to(installation[2] / name)
    return fake_npu


RUN_BUNDLED_BUILD = """
from mlvcd.codec.blocks import create_blocks
from mlvcd.codec.gop import Gop
from mlvcd.inference.backends import Backend, create_encoder
from mlvcd.inference.npu.build_lookup import find_network_spec
from mlvcd.model.catalog import load_model
from mlvcd.units.size import Size

model, size = load_model("dash"), Size(640, 360)
spec = find_network_spec(model, "encoder", size, 1)
encoder = create_encoder(Backend(model, size, spec.create_network("npu-lite"), "npu-lite", ""), Gop())
encoder.analyze_frame(create_blocks(size), 30, encoder.payload.create_symbols())
print(spec.builds[0].name)
"""


def test_the_real_lite_package_runs_a_bundled_build(installation, arm_npu, tmp_path):
    output = subprocess.check_output([installation[1], "-c", RUN_BUNDLED_BUILD], cwd=tmp_path, text=True)
    assert output.startswith("the bundled ")
    assert len(arm_npu.jobs) == 1


# At a bundled size, the start-up check's CPU decoder takes minutes under emulation.
@pytest.mark.parametrize(
    ("backend", "size"),
    [("npu-resident", SIZE), ("npu-lite", SIZE), mark_long("npu-lite", Size(640, 360))],
    ids=str,
)
def test_a_recording_from_aarch64_decodes_on_this_machine(
    installation, arm_npu, start_daemon, tmp_path, backend, size
):
    flags = ["--source", "demo", "--size", str(size), "--fps", "2", "--backend", backend]
    daemon = start_daemon(*flags, program=[installation[1], "-m", "mlvcd"], cwd=tmp_path)
    status = daemon.wait_until(lambda status: status["frames"] - status["dropped"] >= 4, timeout_seconds=600)
    assert status["backend"] == backend
    assert status["compiled"] is True
    assert status["keyframes"] == 1
    arm_npu.inject_fault_once(fail_job_partway)
    status = daemon.wait_until(lambda status: status["keyframes"] == 2)
    assert daemon.wait_for_frames(status["frames"] + 3)["drops"]["network"] == 1
    daemon.stop()
    scene = DemoScene(CaptureOptions(size))
    with Reader(daemon.list_segments()[0]) as reader:
        coded = [frame for frame in reader if frame.kind != "dropped"]
    assert coded
    for frame in coded:
        earlier, own, later = (
            compute_psnr(frame.picture, scene.render_picture(frame.seconds + s)) for s in (-0.5, 0, 0.5)
        )
        assert own > max(32, earlier, later)
