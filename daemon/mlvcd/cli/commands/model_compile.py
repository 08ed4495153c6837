"""`mlvcd model compile`"""

import sys
from argparse import Namespace
from dataclasses import asdict
from math import ceil

from mlvcd.cli.output import format_table, print_result
from mlvcd.inference.npu.builds import get_cache_directories
from mlvcd.inference.npu.environment import TOOLKIT_VERSION
from mlvcd.inference.npu.runtimes import CORE_COUNT, get_default_bands
from mlvcd.model.catalog import load_model
from mlvcd.tools.npu_compiler.compiler import compile_model
from mlvcd.tools.npu_compiler.toolkit import Toolkit
from mlvcd.units.formatting import format_model_id
from mlvcd.util.atomic_file import write_atomically

MS_PER_MEGACYCLE = (1.5, 2.0)  # range from published timings of other networks; not measured


def main(arguments: Namespace) -> None:
    model, size = load_model(arguments.model), arguments.size
    bands = arguments.bands or get_default_bands(size)
    directory = (arguments.output or get_cache_directories()[0]).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    results = compile_model(Toolkit(lambda text: print(text, file=sys.stderr)), model, size, bands)
    builds = []
    for result in results:
        stamp = result.build.stamp
        with write_atomically(directory / stamp.file_name) as temporary_path:
            temporary_path.write_bytes(result.build.content)
        builds.append(
            {
                "path": str(directory / stamp.file_name),
                "role": stamp.role,
                "size": stamp.size,
                "cycles": result.cycles,
                "layers": [asdict(layer) for layer in result.layers],
            }
        )
    cycles = results[0].cycles * ceil(bands / CORE_COUNT)
    min_ms, max_ms = (cycles / 1e6 * ms for ms in MS_PER_MEGACYCLE)
    fields = {
        "model": model.manifest.name,
        "model_id": format_model_id(model.id),
        "size": str(size),
        "bands": bands,
        "toolkit": TOOLKIT_VERSION,
        "cpu_ops": [op for result in results for op in result.cpu_ops],
        "cycles_per_core": cycles,
        "layers": builds[0]["layers"],
        "builds": builds,
    }
    rows = [
        (str(build["path"]), f"{result.cycles / 1e6:.2f} M cycles")
        for build, result in zip(builds, results, strict=True)
    ]
    summary = (
        f"{size}, bands {bands}: {cycles / 1e6:.2f} M cycles on the busiest core, "
        f"an estimated {min_ms:.0f} to {max_ms:.0f} ms per frame; every operator runs on the NPU"
    )
    print_result(arguments.json, fields, f"{format_table(rows)}\n{summary}")
