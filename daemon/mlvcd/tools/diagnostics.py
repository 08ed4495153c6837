"""Read-only checks of everything that recording depends on, with a fix for each failure."""

import os
import pwd
import shlex
import shutil
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from mlvcd.capture.factory import open_source
from mlvcd.capture.negotiation import DEFAULT_SIZE
from mlvcd.codec import is_compiled
from mlvcd.config.schema import CameraConfig
from mlvcd.config.settings import Config
from mlvcd.control.client import send_command
from mlvcd.errors import BackendError, MlvcdError, ModelError, describe_error
from mlvcd.inference.backends import BACKENDS, CPU
from mlvcd.inference.npu import hardware, librknnrt
from mlvcd.inference.npu.build_lookup import find_network_spec
from mlvcd.inference.npu.environment import TOOLKIT_VERSION
from mlvcd.inference.npu.lite import NOT_INSTALLED_MESSAGE
from mlvcd.inference.npu.runtimes import NPU_BACKENDS, get_default_bands
from mlvcd.inference.npu.validation import validate_backend
from mlvcd.model.catalog import load_model
from mlvcd.sensors.button import Button
from mlvcd.sensors.gps import GpsReceiver
from mlvcd.store.layout import LEDGER_NAME, check_marker
from mlvcd.store.retention.policy import DEFAULT_FREE_BYTES
from mlvcd.units.formatting import format_amount
from mlvcd.units.size import Size

SERVICE_USER = "mlvcd"

SETUP_FIX = "run `mlvcd setup` as root, which installs the runtime and rknn-toolkit-lite2"
KERNEL_FIX = "boot an image with Rockchip's vendor kernel (5.10 or 6.1), which has the RKNPU driver"
CAMERA_FIXES = {
    "permission denied": "add the user to the camera's group, usually video, and log in again",
    "busy": "stop the program that `fuser -v /dev/video*` names",
    "USB bus": "`lsusb -t` shows which cameras share a controller",
    "no picture": "check the cable and the signal; a sensor behind rkisp also needs the rkaiq service",
    "": "set source under [camera], or pass --source; `v4l2-ctl --list-devices` lists the cameras",
}


class CheckResult(NamedTuple):
    """The field names are the keys of `mlvcd doctor --json`."""

    check: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


def switch_to_service_user() -> None:
    """Root passes every permission check, so its results would not apply to the service."""
    if os.geteuid() == 0:
        with suppress(KeyError):
            user = pwd.getpwnam(SERVICE_USER)
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)


def get_user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _downgrade_failure(result: CheckResult) -> CheckResult:
    return result._replace(state="warning") if result.state == "failed" else result


def run_checks(config: Config) -> list[CheckResult]:
    cameras = [_check_camera(camera, config.socket) for camera in config.cameras]
    sizes = dict.fromkeys(size for _, size in cameras)
    nodes = hardware.find_device_nodes()
    runtime = dict.fromkeys(result for size in sizes for result in _check_runtime(config, size))
    npu = [_check_driver(nodes), _check_permissions(nodes), *runtime]
    if CPU in BACKENDS[config.codec.backend] and (config.codec.backend == CPU or not hardware.is_rk3588()):
        npu = list(map(_downgrade_failure, npu))  # inference is expected to run on the CPU
    devices = [*(result for result, _ in cameras), *_check_sensors(config)]
    return [_check_codec(), *npu, *devices, _check_store(config)]


def _check_codec() -> CheckResult:
    if is_compiled():
        return CheckResult("codec", "ok", "compiled")
    return CheckResult("codec", "failed", "not compiled, so it is slow", "reinstall mlvcd with pip")


def _check_driver(nodes: list[Path]) -> CheckResult:
    if nodes:
        return CheckResult("driver", "ok", f"RKNPU, at {', '.join(map(str, nodes))}")
    if not hardware.is_rk3588():
        return CheckResult("driver", "failed", "this is not an RK3588", "the CPU back end needs no driver")
    cause = "the kernel has no RKNPU driver"
    if hardware.has_mainline_driver():
        cause = "the mainline driver, rocket, does not work with the runtime"
    return CheckResult("driver", "failed", cause, KERNEL_FIX)


def _check_permissions(nodes: list[Path]) -> CheckResult:
    user, denied = get_user_name(), [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]
    if not denied:
        return CheckResult("permissions", "ok", f"{user} may use the NPU" if nodes else "no NPU device")
    groups = sorted({_get_group_name(node) for node in denied if node.exists()})
    if not groups:
        fix = "pass the device into the container or the sandbox"
    elif "root" in groups:
        fix = "add a udev rule that sets the device's group to render and its mode to 0660"
    else:
        fix = f"run `usermod -aG {','.join(groups)} {user}` as root, and log in again"
    return CheckResult("permissions", "failed", f"{user} may not use {', '.join(map(str, denied))}", fix)


def _get_group_name(path: Path) -> str:
    try:
        return path.group()
    except KeyError:
        return str(path.stat().st_gid)


def _check_runtime_version(path: Path) -> CheckResult:
    version = librknnrt.read_library_version(path)
    if version is None:
        return CheckResult("runtime", "warning", f"{path} does not state its version", SETUP_FIX)
    detail = f"{path}, version {'.'.join(map(str, version))}"
    if version < tuple(map(int, TOOLKIT_VERSION.split("."))):
        detail += f", is older than the compiler's {TOOLKIT_VERSION}"
        return CheckResult("runtime", "warning", detail, SETUP_FIX)
    return CheckResult("runtime", "ok", detail)


def _check_runtime(config: Config, size: Size) -> Iterator[CheckResult]:
    model, bands = load_model(config.model), config.codec.bands or get_default_bands(size)
    try:
        yield _check_runtime_version(librknnrt.get_library_path())
        spec = find_network_spec(model, "encoder", size, bands)
    except BackendError as error:
        yield CheckResult("runtime", "failed", str(error), f"on an RK3588, {SETUP_FIX}")
        return
    except ModelError as error:
        cause, _, fix = str(error).rpartition("; ")
        yield CheckResult("build", "failed", cause, fix)
        return
    yield CheckResult("build", "ok", ", ".join(dict.fromkeys(build.name for build in spec.builds)))
    results = []
    for backend in NPU_BACKENDS:
        try:
            validation = validate_backend(model, "encoder", spec, backend)
            detail = f"{validation}; {1000 * validation.frame_seconds:.1f} ms per frame at {size}"
            results.append(CheckResult(backend, "ok", detail))
        except BackendError as error:
            fix = (
                SETUP_FIX
                if str(error) == NOT_INSTALLED_MESSAGE
                else f"fix the failures above, or {SETUP_FIX}"
            )
            results.append(CheckResult(backend, "failed", str(error), fix))
    has_usable_backend = any(r.state == "ok" and r.check in BACKENDS[config.codec.backend] for r in results)
    yield from map(_downgrade_failure, results) if has_usable_backend else results


def _check_camera(config: CameraConfig, socket_path: Path | None) -> tuple[CheckResult, Size]:
    """Returns the result and the resolution at which the camera is recorded."""
    with suppress(MlvcdError):
        for status in send_command("status", socket_path)["cameras"]:
            if status["source"].startswith(f"{Path(config.source)} (") and status["state"] == "recording":
                size = Size(status["width"], status["height"])
                return CheckResult("camera", "ok", f"{status['source']} is being recorded"), size
    try:
        with closing(open_source(config.source, config.capture_options)) as source:
            if not any(frame.get_picture() for frame in islice(source.stream_frames(threading.Event()), 100)):
                raise MlvcdError(f"{source.description} delivers no usable picture")
    except (MlvcdError, OSError) as error:
        fix = next(fix for substring, fix in CAMERA_FIXES.items() if substring in describe_error(error))
        return CheckResult("camera", "failed", describe_error(error), fix), config.size or DEFAULT_SIZE
    size, fps = source.video.size, float(source.video.fps)
    return CheckResult("camera", "ok", f"{source.description} at {size}, {fps:.4g} fps"), size


def _check_sensors(config: Config) -> Iterator[CheckResult]:
    """Does not open the devices, because that would consume a running recorder's NMEA sentences."""
    for sensor, path, access in (
        (GpsReceiver, config.sensors.gps_device, os.R_OK | os.W_OK),
        (Button, config.sensors.button_device, os.R_OK),
    ):
        name = sensor.kind.lower()
        if path and not path.exists():
            fix = "connect the device, or correct its path in the configuration"
            yield CheckResult(name, "failed", f"{path} does not exist", fix)
        elif path and not os.access(path, access):
            fix = f"add the user to its group, usually {sensor.group}, and log in again"
            yield CheckResult(name, "failed", f"{get_user_name()} may not use {path}", fix)
        elif path:
            yield CheckResult(name, "ok", f"{path}; `mlvcd status` shows whether it works")


def _check_store(config: Config) -> CheckResult:
    root, user = config.store, get_user_name()
    if root is None:
        return CheckResult("store", "failed", "no path is set", "pass --store DIR, or set path under [store]")
    chown_fix = f"run `chown -R {user} {shlex.quote(str(root))}` as root; mount FAT and exFAT with uid={user}"
    try:
        check_marker(root)
    except MlvcdError as error:
        cause, _, fix = str(error).rpartition("; ")
        return CheckResult("store", "failed", cause, fix)
    except OSError as error:
        return CheckResult("store", "failed", describe_error(error), chown_fix)
    if os.statvfs(root).f_flag & os.ST_RDONLY:
        fix = "check the card with fsck, and mount it again"
        return CheckResult("store", "failed", f"{root} is mounted read-only", fix)
    directories = [root / camera.name for camera in config.cameras]
    for directory in (root, root / LEDGER_NAME, *directories):
        if directory.exists() and not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
            return CheckResult("store", "failed", f"{user} may not write to {directory}", chown_fix)
    free_bytes = shutil.disk_usage(root).free
    detail = f"{root}, with {format_amount(free_bytes, 'B')} free"
    if free_bytes < DEFAULT_FREE_BYTES and not any(any(path.glob("*.mlvc")) for path in directories):
        return CheckResult("store", "warning", detail, "free some space on this disk, or use a larger one")
    return CheckResult("store", "ok", detail)
