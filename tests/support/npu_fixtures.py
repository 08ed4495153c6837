"""Fixtures for the fake NPU, and for the vendor's compiler and simulator."""

import os
import pickle
import socket
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest

from mlvcd.tools.npu_compiler.compiler import WORKER_SCRIPT
from mlvcd.tools.npu_compiler.toolkit import Toolkit
from support.common import ROOT, SIZE
from support.fake_npu import SUPPORT_DIRECTORY, FakeNpu, build_library, get_lowered_graph, get_shapes

CACHE = os.environ.get("MLVCD_CACHE", str(ROOT / ".venv/cache"))


@pytest.fixture(scope="module")
def toolkit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLVCD_CACHE", CACHE)
        return Toolkit(print)


@pytest.fixture(scope="session")
def fake_librknnrt(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("librknnrt"))


@pytest.fixture
def fake_npu(fake_librknnrt, socket_path, tmp_path, monkeypatch):
    """An NPU for this process and its children, with both back ends and with builds for `SIZE`."""
    npu = FakeNpu(socket_path.with_name("npu.sock"), fake_librknnrt, tmp_path / "cache")
    for name, value in npu.environment.items():
        monkeypatch.setenv(name, value)
    npu.install_builds(SIZE)
    npu.install_lite_double()
    yield npu
    npu.close()


@pytest.fixture
def simulated_npu(fake_npu, toolkit):
    """The fake NPU, with the vendor's simulator computing its jobs."""
    lock = threading.Lock()

    @cache
    def start_simulator(role, size, model):
        directory, graph = (
            Path(stack.enter_context(TemporaryDirectory())),
            get_lowered_graph(role, size, model),
        )
        (directory / "graph.onnx").write_bytes(graph)
        listener = stack.enter_context(socket.create_server(str(directory / "socket"), family=socket.AF_UNIX))
        listener.settimeout(120)
        stack.enter_context(
            toolkit.start_script(
                SUPPORT_DIRECTORY / "simulate.py",
                str(WORKER_SCRIPT),
                "graph.onnx",
                "socket",
                directory=directory,
            )
        )
        stream = stack.enter_context(stack.enter_context(listener.accept()[0]).makefile("rwb"))
        graph = onnx.load_model_from_string(graph).graph

        def compute(inputs):
            with lock:
                pickle.dump(
                    [(inputs[name].tobytes(), shape) for name, shape in get_shapes(graph.input).items()],
                    stream,
                )
                stream.flush()
                outputs = [
                    np.frombuffer(data, np.float32).reshape(shape) for data, shape in pickle.load(stream)
                ]
            return dict(zip(get_shapes(graph.output), outputs, strict=True))

        return compute

    with ExitStack() as stack:
        fake_npu.compute = start_simulator
        yield fake_npu
