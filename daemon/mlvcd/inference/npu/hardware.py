"""Detects the NPU and its driver through procfs and sysfs."""

from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
DRIVERS_DIRECTORY = "sys/bus/platform/drivers"


def is_rk3588() -> bool:
    """Also true for variants such as the RK3588S, which have the same NPU."""
    with suppress(OSError):
        return b"rockchip,rk3588" in (ROOT / "proc/device-tree/compatible").read_bytes()
    return False


def has_mainline_driver() -> bool:
    """The mainline driver, rocket, is incompatible with Rockchip's runtime."""
    return (ROOT / DRIVERS_DIRECTORY / "rocket").is_dir()


def find_device_nodes() -> list[Path]:
    """Depending on its configuration, Rockchip's driver has DRM nodes with varying numbers, or /dev/rknpu."""
    drm_nodes = [
        ROOT / "dev/dri" / node.name
        for node in sorted(ROOT.glob(f"{DRIVERS_DIRECTORY}/RKNPU/*npu/drm/*"))
        if node.is_dir() and not node.is_symlink()
    ]
    return drm_nodes or [ROOT / "dev/rknpu" for _ in ROOT.glob("sys/class/misc/rknpu")]
