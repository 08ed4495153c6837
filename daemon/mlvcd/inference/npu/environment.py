"""Virtual environments for Rockchip's Python packages, which have no builds for mlvcd's own interpreter."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlvcd.errors import BackendError
from mlvcd.inference.npu.builds import SHARED_CACHE, get_cache_directories

TOOLKIT_VERSION = "2.5.0"
PYTHON_MINOR_VERSIONS = (12, 11, 10)  # supported by Rockchip; the first is the one to download
HOME_DIRECTORIES = ("/home", "/root", "/run/user")  # the service's sandbox hides these
MARKER_NAME = "receipt"


@dataclass(frozen=True)
class VendorEnvironment:
    name: str  # of the environment's directory in the cache
    package: str  # installed without its declared dependencies
    dependencies: Sequence[str]
    is_used_by_service: bool

    @property
    def marker(self) -> str:
        """The content of the marker file, which is written last and so identifies a complete installation."""
        return "\n".join([f"{self.package}=={TOOLKIT_VERSION}", *self.dependencies])

    def find_python(self) -> Path | None:
        """The interpreter in the first cache that has a complete and current installation, if any."""
        for directory in (cache.absolute() / self.name for cache in get_cache_directories()):
            python, marker = directory / "bin/python", directory / MARKER_NAME
            is_usable = os.access(python, os.X_OK) and os.access(marker, os.R_OK)
            if is_usable and marker.read_bytes() == self.marker.encode():
                return python
        return None

    def install(self, report_progress: Callable[[str], object]) -> Path:
        """Create the environment unless a cache has it. Returns its interpreter."""
        import fcntl  # Linux only

        if python := self.find_python():
            return python
        directory = get_cache_directories()[0].absolute() / self.name
        directory.parent.mkdir(parents=True, exist_ok=True)
        with directory.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.find_python() is None:
                report_progress(f"Installing {self.package} {TOOLKIT_VERSION} in {directory}...")
                self._create(directory)
        return directory / "bin/python"

    def _create(self, directory: Path) -> None:
        cache, python = directory.parent, str(directory / "bin/python")
        interpreter = self._select_interpreter(cache)
        (directory / MARKER_NAME).unlink(missing_ok=True)
        self._run_uv(cache, "venv", "--no-project", "--clear", "--python", interpreter, str(directory))
        # The service cannot write bytecode to the cache.
        install = ("pip", "install", "--compile-bytecode", "--python", python)
        self._run_uv(cache, *install, *self.dependencies)
        self._run_uv(cache, *install, "--no-deps", f"{self.package}=={TOOLKIT_VERSION}")
        (directory / MARKER_NAME).write_text(self.marker)

    def _select_interpreter(self, cache: Path) -> str:
        """The newest installed interpreter that is supported, or else a version for uv to download."""
        hidden_directories = HOME_DIRECTORIES if self.is_used_by_service and cache == SHARED_CACHE else ()
        installed = json.loads(
            self._run_uv(cache, "python", "list", "--only-installed", "--output-format=json")
        )
        for minor in PYTHON_MINOR_VERSIONS:
            for entry in installed:
                path = (cache / entry["path"]).resolve()
                if (
                    entry["key"].startswith(f"cpython-3.{minor}.")
                    and entry["variant"] == "default"
                    and not any(map(path.is_relative_to, hidden_directories))
                ):
                    return str(path)
        return f"cpython@3.{PYTHON_MINOR_VERSIONS[0]}"

    def _run_uv(self, cache: Path, *arguments: str) -> str:
        """Returns uv's standard output. Interpreters are downloaded into `cache`."""
        from uv import find_uv_bin

        # pyenv exposes only its selected versions on PATH.
        pyenv_directories = Path(os.environ.get("PYENV_ROOT", os.devnull)).glob("versions/*/bin")
        search_path = os.pathsep.join([*map(str, pyenv_directories), *os.get_exec_path()])
        environment = os.environ | {"PATH": search_path, "UV_PYTHON_INSTALL_DIR": str(cache / "python")}
        command = [find_uv_bin(), "--no-cache", "--system-certs", "--color=never", *arguments]
        result = subprocess.run(
            command,
            cwd=cache,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if result.returncode:
            cause = " ".join(result.stderr.rpartition("error: ")[2].split())
            raise BackendError(
                f"cannot install {self.package}, which needs Python 3.{min(PYTHON_MINOR_VERSIONS)} "
                f"to 3.{max(PYTHON_MINOR_VERSIONS)}: {cause}"
            )
        return result.stdout


# The compiler's declared dependencies would add OpenCV's GUI libraries, and gigabytes of PyTorch.
COMPILER_ENVIRONMENT = VendorEnvironment(
    "toolkit",
    "rknn-toolkit2",
    (
        *("numpy==1.26.4", "onnx==1.18.0", "onnxruntime<1.27", "protobuf==4.25.4", "setuptools==80.9.0"),
        *("fast-histogram", "opencv-python-headless<4.12", "psutil", "ruamel.yaml", "scipy", "tqdm"),
    ),
    is_used_by_service=False,
)
LITE_ENVIRONMENT = VendorEnvironment(
    "lite", "rknn-toolkit-lite2", ("numpy", "psutil", "ruamel.yaml"), is_used_by_service=True
)
