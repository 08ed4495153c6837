"""Runs rknn-toolkit2, the vendor's compiler, in a separate environment because it pins old libraries."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from mlvcd.errors import ModelError
from mlvcd.inference.npu.environment import COMPILER_ENVIRONMENT
from mlvcd.inference.npu.hardware import find_device_nodes


class Toolkit:
    def __init__(self, report_progress: Callable[[str], object]) -> None:
        """Installs the environment if it is missing."""
        # The toolkit's Arm build opens the NPU, and crashes without one.
        if sys.platform != "linux" or not (platform.machine() == "x86_64" or find_device_nodes()):
            raise ModelError("rknn-toolkit2 needs Linux on x86-64, or a Rockchip board with its NPU driver")
        self._python = COMPILER_ENVIRONMENT.install(report_progress)

    def start_script(self, script: Path, *arguments: str, directory: Path) -> subprocess.Popen[bytes]:
        """Run `script` in `directory`, where the toolkit writes its files. Output goes to `directory`/log."""
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "TMPDIR": str(directory)}
        with (directory / "log").open("wb") as log:
            command = [str(self._python), "-I", str(script), *arguments]
            return subprocess.Popen(
                command, cwd=directory, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )


def get_last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2].strip() or "no output"
