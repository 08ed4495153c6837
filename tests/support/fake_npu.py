"""The server behind librknnrt.c: it computes jobs in the native layout, records them, and injects faults."""

import json
import socketserver
import struct
import subprocess
import sysconfig
import threading
import venv
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from mlvcd import Reader
from mlvcd.inference.cpu import ort
from mlvcd.inference.npu.build_lookup import get_stamps
from mlvcd.inference.npu.builds import parse_build
from mlvcd.inference.npu.environment import LITE_ENVIRONMENT, MARKER_NAME
from mlvcd.model.catalog import load_model
from mlvcd.tools.npu_compiler.lowering import lower_model
from mlvcd.units.size import Size

SUPPORT_DIRECTORY = Path(__file__).parent
LITE_DIRECTORY = SUPPORT_DIRECTORY / "lite"
TIMED_OUT, CRASH = -2, -99


def build_library(directory, compiler="cc"):
    path = directory / "librknnrt.so"
    flags = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC"]
    subprocess.run([compiler, *flags, "-o", path, SUPPORT_DIRECTORY / "librknnrt.c"], check=True)
    return path


@cache
def get_lowered_graph(role, size, model=None):
    return lower_model(model or load_model("dash"), role, Size(*map(int, str(size).split("x"))))


def get_shapes(tensors):
    return {tensor.name: [dim.dim_value for dim in tensor.type.tensor_type.shape.dim] for tensor in tensors}


def create_fake_build(stamp, model=None):
    """A build with the compiler's container format and `stamp`, but no program."""
    graph = onnx.load_model_from_string(get_lowered_graph(stamp.role, stamp.size, model)).graph
    tensors = [
        {"url": name, "size": shape} for name, shape in get_shapes([*graph.input, *graph.output]).items()
    ]
    summary = json.dumps({"input_num": len(graph.input), "norm_tensor": tensors}).encode()
    program = f"\0{stamp}\0".encode()
    return (
        struct.pack("<4s12xQ40x", b"RKNN", len(program)) + program + struct.pack("<Q", len(summary)) + summary
    )


def round_to_fp16(graph):
    """The same graph, with its weights and the result of every operator rounded to fp16."""
    model = onnx.load_model_from_string(graph)
    nodes, constants = [], {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type.startswith("Conv") and (weight := constants.get(node.input[1])):
            weight.raw_data = onnx.numpy_helper.to_array(weight).astype("f2").astype("f4").tobytes()
        (name,) = node.output
        node.output[0] = f"{name} exact"
        nodes += [
            node,
            helper.make_node("Cast", node.output, [f"{name} half"], to=TensorProto.FLOAT16),
            helper.make_node("Cast", [f"{name} half"], [name], to=TensorProto.FLOAT),
        ]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


@cache
def create_emulator(role, size, model=None):
    """A function from the graph's inputs to its outputs, by name."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(
        round_to_fp16(get_lowered_graph(role, size, model)), options, ["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def decode_pictures(path, backend="cpu"):
    with Reader(path, backend=backend) as reader:
        return [frame.picture for frame in reader]


def get_plane_size(shape):
    pixel_count = shape[1] * shape[2]
    return pixel_count if pixel_count == 1 else pixel_count + -pixel_count % 4


def from_native(data, shape):
    planes = np.frombuffer(data, np.float16).reshape(-1, get_plane_size(shape), 8)[:, : shape[1] * shape[2]]
    return planes.transpose(0, 2, 1).reshape(1, *shape).astype(np.float32)


def to_native(tensor, shape):
    planes = np.full((shape[0] // 8, get_plane_size(shape), 8), np.nan, np.float16)
    planes[:, : shape[1] * shape[2]] = tensor.reshape(len(planes), 8, -1).transpose(0, 2, 1)
    return planes.tobytes()


@dataclass
class Job:
    context: int
    core_mask: int
    allocations: int
    synced_bytes: int  # by this context so far
    memory: dict  # the allocation number of each tensor's buffer
    inputs: dict
    outputs: dict = field(default_factory=dict)  # an omitted output is not written
    status: int = 0

    @property
    def is_resident(self):
        """Only npu-resident allocates more buffers than there are tensors."""
        return self.allocations > len(self.memory)


class FakeNpu(socketserver.ThreadingUnixStreamServer):
    """`before_job` and `after_job` are hooks that may modify each job. `rknn_init` returns `init_status`."""

    daemon_threads = True

    def __init__(self, socket, library, cache_directory):
        super().__init__(str(socket), _ContextHandler)
        self.environment = {
            "FAKE_NPU_SOCKET": str(socket),
            "MLVCD_LIBRKNNRT": str(library),
            "MLVCD_CACHE": str(cache_directory),
        }
        self.cache = cache_directory
        self.compute, self.model = create_emulator, None
        self.before_job = self.after_job = lambda job: None
        self.init_status, self.tensor_format = 0, 2
        self.jobs, self.contexts = [], set()
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def install_builds(self, size, bands=1):
        """Put builds for this size in the cache."""
        self.cache.mkdir(exist_ok=True)
        for role in ("encoder", "decoder"):
            for stamp in get_stamps(self.model or load_model("dash"), role, size, bands):
                (self.cache / stamp.file_name).write_bytes(create_fake_build(stamp, self.model))

    def install_lite_double(self):
        """An environment whose interpreter is this one, with the double in place of rknn-toolkit-lite2."""
        directory = self.cache / LITE_ENVIRONMENT.name
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
        venv.create(directory, symlinks=True)
        (packages / "double.pth").write_text(f"{LITE_DIRECTORY}\n{Path(np.__file__).parent.parent}\n")
        (directory / MARKER_NAME).write_text(LITE_ENVIRONMENT.marker)

    def inject_fault_once(self, fault):
        """Apply `fault` to the next job that finishes."""
        faults = [fault]

        def after(job):
            with suppress(IndexError):
                faults.pop()(job)

        self.after_job = after

    def hang_job(self, job):
        self.closed.wait()


def fail_job(job):
    job.outputs, job.status = {}, TIMED_OUT


def fail_job_partway(job):
    """The symbols have been written, and the reference has not."""
    del job.outputs["feature"], job.outputs["echo"]
    job.status = TIMED_OUT


def crash_process(job):
    job.status = CRASH


def create_symbol_fault(value):
    def fault(job):
        job.outputs["detail"][0, -1, -1, -1] = value

    return fault


class _ContextHandler(socketserver.StreamRequestHandler):
    def read(self, layout):
        return struct.unpack(layout, self.rfile.read(struct.calcsize(layout)))

    def handle(self):
        npu = self.server
        build = parse_build("the build", self.rfile.read(*self.read("<I")))
        if npu.init_status:
            self.wfile.write(struct.pack("<i", npu.init_status))
            return
        compute, tensors = (
            npu.compute(build.stamp.role, build.stamp.size, npu.model),
            build.inputs | build.outputs,
        )
        npu.contexts.add(self)
        with suppress(struct.error, ConnectionError):  # the library closed the socket
            self.wfile.write(struct.pack("<iII", 0, len(build.inputs), len(build.outputs)))
            for name, shape in tensors.items():
                self.wfile.write(struct.pack("<64s4I", name.encode(), *shape, npu.tensor_format))
            while True:
                self.serve_job(build, compute, tensors)
        npu.contexts.remove(self)

    def serve_job(self, build, compute, tensors):
        npu = self.server
        core_mask, allocations, synced_bytes, *numbers = self.read(f"<III{len(tensors)}Q")
        inputs = {
            name: from_native(*self.read(f"{2 * shape[0] * get_plane_size(shape)}s"), shape)
            for name, shape in build.inputs.items()
        }
        memory = dict(zip(tensors, numbers, strict=True))
        job = Job(id(self), core_mask, allocations, synced_bytes, memory, inputs)
        npu.before_job(job)
        job.outputs = compute(job.inputs)
        npu.after_job(job)
        npu.jobs.append(Job(job.context, core_mask, allocations, synced_bytes, memory, {}))
        self.wfile.write(struct.pack("<i", job.status))
        for name, shape in build.outputs.items():
            data = to_native(job.outputs[name], shape) if name in job.outputs else b""
            self.wfile.write(struct.pack("<I", len(data)) + data)
