"""`mlvcd setup`"""

import platform
import sys
from argparse import Namespace

from mlvcd.cli.output import format_table, print_result
from mlvcd.errors import BackendError
from mlvcd.inference.npu.environment import LITE_ENVIRONMENT
from mlvcd.tools.npu_compiler.runtime_installer import RUNTIME_SHA256, RUNTIME_URL, install_runtime


def main(arguments: Namespace) -> None:
    if (sys.platform, platform.machine()) != ("linux", "aarch64"):
        raise BackendError(
            f"the NPU's runtime needs Linux on aarch64, not {sys.platform} on {platform.machine()}; "
            "recording on the CPU needs no setup"
        )
    url = arguments.runtime.absolute().as_uri() if arguments.runtime else RUNTIME_URL
    runtime = install_runtime(url, arguments.sha256 or RUNTIME_SHA256)
    python = LITE_ENVIRONMENT.install(lambda text: print(text, file=sys.stderr))
    fields = {"runtime": str(runtime), "lite": str(python.parent.parent)}
    print_result(arguments.json, fields, format_table(list(fields.items())))
