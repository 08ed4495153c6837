import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from mlvcd import MlvcdError

SHARED_DIRECTORY = Path("/share")


def run_command(line, check=True, **options):
    print(f"{time.monotonic():.0f} s: {line}", flush=True)
    result = subprocess.run(line.split(), capture_output=True, text=True, **options)
    assert not (check and result.returncode), result
    return result


def wait_until(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(MlvcdError):
            if result := condition():
                return result
        time.sleep(0.5)
    raise TimeoutError


def copy_to_host(store, name):
    shutil.copytree(store, SHARED_DIRECTORY / name, copy_function=shutil.copyfile)
