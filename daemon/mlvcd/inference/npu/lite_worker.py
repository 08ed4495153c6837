"""Runs one build through rknn-toolkit-lite2: lite_worker.py SOCKET_FD MEMORY_FD BUILD_FD

This script runs in the vendor's environment, on Python 3.10 to 3.12, where mlvcd is not installed.
Each request is a line of JSON on the socket, and each reply is null or an error message. The first request
has `core_mask`, `library` and `buffers`, which maps a name to its byte offset and NHWC shape in the shared
memory. Each later one names the buffers of a job's `inputs` and `outputs`.
"""

import json
import mmap
import socket
import sys
from typing import Any

import numpy as np


class LiteWorker:
    def __init__(self, memory_fd: int, build_fd: int, request: dict[str, Any]) -> None:
        from rknnlite.api import RKNNLite, rknn_runtime

        # Version 2.5.0 has no parameter for the runtime's path, and would look only in /usr/lib.
        rknn_runtime.LIBRKNNRT_PATH = request["library"]
        rknn_runtime.RKNNRuntime._get_rknn_api_lib_path = lambda _: request["library"]
        memory = mmap.mmap(memory_fd, 0)
        self._buffers: dict[str, Any] = {
            name: np.ndarray(shape, np.float16, memory, offset)
            for name, (offset, shape) in request["buffers"].items()
        }
        self._runner = RKNNLite()
        if self._runner.load_rknn(f"/proc/self/fd/{build_fd}"):
            raise RuntimeError("load_rknn failed")
        if self._runner.init_runtime(core_mask=request["core_mask"]):
            raise RuntimeError("init_runtime failed")

    def run_job(self, request: dict[str, Any]) -> None:
        """The library takes NHWC inputs and returns NCHW float32. It does not report a failed job."""
        inputs, outputs = ([self._buffers[name] for name in request[side]] for side in ("inputs", "outputs"))
        results = self._runner.inference(inputs, data_format=["nhwc"] * len(inputs)) or []
        results = [result.transpose(0, 2, 3, 1) for result in results]
        if [result.shape for result in results] != [output.shape for output in outputs]:
            raise RuntimeError("inference did not return the build's outputs")
        for output, result in zip(outputs, results, strict=True):
            output[...] = result


def serve_requests(socket_fd: int, memory_fd: int, build_fd: int) -> None:
    """Returns when the recorder closes the socket."""
    worker = None
    with socket.socket(fileno=socket_fd) as connection:
        for request in map(json.loads, connection.makefile("rb")):
            reply = None
            try:
                if worker is None:
                    worker = LiteWorker(memory_fd, build_fd, request)
                else:
                    worker.run_job(request)
            except Exception as error:  # the library has no error type of its own
                reply = str(error) or type(error).__name__
            connection.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    serve_requests(*map(int, sys.argv[1:]))
