"""Runs a few frames on an NPU back end in a child process, so the caller survives a crash or a hang."""

import os
import pickle
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlvcd.codec.payload import Symbols
from mlvcd.codec.references import InferenceRequest
from mlvcd.errors import BackendError
from mlvcd.inference.npu.librknnrt import RknnContext
from mlvcd.inference.npu.runtimes import ANY_IDLE_CORE, NetworkSpec
from mlvcd.inference.npu.session import describe_exit_status
from mlvcd.media.picture import Pixels

PROBE_TIMEOUT_SECONDS = 20


@dataclass
class ProbeFrame:
    """The caller sets `blocks` or `symbols`, and the probe fills in the other fields."""

    request_arguments: tuple[int, int, int, int, bool]  # of an `InferenceRequest`
    blocks: Pixels
    symbols: Symbols
    references: list[NDArray[np.float16]]  # the output reference of each band
    elapsed_seconds: float = 0


class ProbeResult(NamedTuple):
    frames: list[ProbeFrame]
    runtime_version: str
    driver_version: str


def run_probe(spec: NetworkSpec, backend: str, frames: list[ProbeFrame]) -> ProbeResult:
    # -P keeps the working directory, which may be an untrusted card, off the module path.
    command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
    payload = pickle.dumps((spec, backend, frames))
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            reply, log = child.communicate(payload, PROBE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise BackendError(f"the probe timed out after {PROBE_TIMEOUT_SECONDS} s") from None
        finally:
            child.kill()
    lines = log.decode(errors="replace").splitlines()
    error_lines = [line for line in lines if line.strip() and not line.startswith("I RKNN")]
    last_error = "".join(f" ({line.strip()})" for line in error_lines[-1:])
    if child.returncode:
        raise BackendError(f"the probe crashed: {describe_exit_status(child.returncode)}{last_error}")
    result: ProbeResult | str = pickle.loads(reply)
    if isinstance(result, str):
        raise BackendError(f"{result}{last_error}")
    return result


def _run_frames(spec: NetworkSpec, backend: str, frames: list[ProbeFrame]) -> ProbeResult:
    network = spec.create_network(backend)
    for frame in frames:
        request, start_time = InferenceRequest(*frame.request_arguments), time.perf_counter()
        if spec.builds[0].stamp.role == "encoder":
            network.encode(request, frame.blocks, frame.symbols)
        else:
            network.decode(request, frame.symbols, frame.blocks)
        frame.elapsed_seconds = time.perf_counter() - start_time
        frame.references = [engine.get_reference(request.target) for engine in network.engines]
    return ProbeResult(frames, *RknnContext(spec.builds[0].content, ANY_IDLE_CORE).query_versions())


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as reply_file:
        os.dup2(2, 1)  # the runtime logs to standard output
        result: ProbeResult | str
        try:
            result = _run_frames(*pickle.load(sys.stdin.buffer))
        except BackendError as error:
            result = str(error)
        pickle.dump(result, reply_file)
