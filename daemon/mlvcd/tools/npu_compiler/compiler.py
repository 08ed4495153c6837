"""Compiles a model's graphs, and rejects builds that are known to be slow or incorrect on a board."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from mlvcd.codec.bands import split_into_bands
from mlvcd.errors import ModelError
from mlvcd.inference.npu.build_lookup import get_stamps
from mlvcd.inference.npu.builds import Build, BuildStamp, parse_build
from mlvcd.model.package import ROLES, Model
from mlvcd.tools.npu_compiler.lowering import lower_model
from mlvcd.tools.npu_compiler.profile import LayerCost, parse_profile
from mlvcd.tools.npu_compiler.toolkit import Toolkit, get_last_line
from mlvcd.units.size import Size

WORKER_SCRIPT = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class CompileResult:
    build: Build
    layers: list[LayerCost]

    @property
    def cycles(self) -> int:
        return sum(layer.cycles for layer in self.layers)

    @property
    def cpu_ops(self) -> list[str]:
        return [layer.op for layer in self.layers if layer.target != "NPU"]


def compile_graph(toolkit: Toolkit, graph: bytes, stamp: BuildStamp) -> CompileResult:
    label = f"the {stamp.role} for {stamp.size}"
    with TemporaryDirectory(prefix="mlvcd-") as name:
        directory = Path(name)
        (directory / "graph.onnx").write_bytes(graph)
        arguments = "graph.onnx", "graph.rknn", str(stamp)
        with toolkit.start_script(WORKER_SCRIPT, *arguments, directory=directory) as worker:
            try:
                worker.wait()
            finally:
                worker.kill()
        log = (directory / "log").read_text(errors="replace")
        if worker.returncode:
            raise ModelError(f"cannot compile {label}: {get_last_line(log)} (status {worker.returncode})")
        build = parse_build(stamp.file_name, (directory / "graph.rknn").read_bytes())
    result = CompileResult(build, parse_profile(log))
    if result.cpu_ops:
        raise ModelError(f"{label} would run these operators on the CPU: {', '.join(result.cpu_ops)}")
    if warning := re.search(r"REGTASK.*", log):
        raise ModelError(f"{label} would miscompute on a board: {warning[0].strip()}")
    return result


def compile_model(toolkit: Toolkit, model: Model, size: Size, bands: int) -> list[CompileResult]:
    """Compile the encoder, if the package has one, and the decoder, for each band size, tallest first."""
    jobs = {
        stamp: (role, band.size)
        for role in ROLES
        if role == "decoder" or model.encoder_graph
        for stamp, band in zip(
            get_stamps(model, role, size, bands), split_into_bands(size, bands), strict=True
        )
    }
    with ThreadPoolExecutor(2) as pool:
        return list(
            pool.map(lambda stamp: compile_graph(toolkit, lower_model(model, *jobs[stamp]), stamp), jobs)
        )
