"""Microsoft's models on the fake NPU, and in the vendor's compiler and simulator."""

import numpy as np
import onnx
import pytest

from mlvcd import Reader
from mlvcd.inference.cpu import create_onnx_session
from mlvcd.inference.npu.build_lookup import get_stamps
from mlvcd.model.package import pack_model
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.tools.npu_compiler import lowering
from mlvcd.tools.npu_compiler.compiler import compile_graph
from mlvcd.tools.npu_compiler.layers import Layer, LayerGraph, pointwise, write_onnx
from mlvcd.tools.npu_compiler.replacements import REPLACEMENTS
from mlvcd.tools.npu_compiler.rewrites import optimize_graph
from mlvcd.units.size import Size
from support.common import mark_long, render_demo_pictures, write_mlvc
from support.synthetic_mlvc import create_mlvc_model

ODD_SIZE = Size(144, 80)


def run_graph(graph, rng):
    inputs = onnx.load_model_from_string(graph).graph.input
    feed = {}
    for tensor in sorted(inputs, key=lambda tensor: tensor.name):
        shape = [dim.dim_value for dim in tensor.type.tensor_type.shape.dim]
        values = (
            1536 + rng.integers(-3, 4, shape)
            if tensor.name in ("z", "y0", "y1")
            else rng.uniform(1, 1.25, shape)
        )
        feed[tensor.name] = values.astype(np.float32)
    session = create_onnx_session(graph, ODD_SIZE, 0)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


@pytest.mark.parametrize("name", ["mlvc-s", "mlvc"])
@pytest.mark.parametrize("role", ["encoder", "decoder"])
def test_rewriting_preserves_the_outputs(monkeypatch, name, role):
    rewritten = run_graph(
        lowering.lower_model(create_mlvc_model(name), role, ODD_SIZE), np.random.default_rng(0)
    )
    monkeypatch.setattr(lowering, "optimize_graph", lambda *_: None)
    original = run_graph(
        lowering.lower_model(create_mlvc_model(name), role, ODD_SIZE), np.random.default_rng(0)
    )
    for output, values in original.items():
        assert np.abs(rewritten[output] - values).max() <= 0.01 * values.std() + 1e-3, output


def test_the_reciprocal_is_accurate_over_its_whole_range():
    graph = LayerGraph({"y": pointwise("Reciprocal", Layer("Input", [], (8, 1, 500), "x"))})
    optimize_graph(graph, REPLACEMENTS)
    x = np.geomspace(0.5, 2048, 4000, dtype=np.float32).reshape(1, 8, 1, 500)
    (y,) = create_onnx_session(write_onnx(graph), ODD_SIZE, 0).run(None, {"x": x})
    assert np.abs(x * y - 1).max() < 1e-4


def measure_cross_decoding(fake_npu, tmp_path, name, bands, backend):
    """Yields each frame's PSNR when decoded on the NPU, and then when decoded on the CPU."""
    fake_npu.model, package = create_mlvc_model(name, working=True), tmp_path / "model.zip"
    package.write_bytes(pack_model(fake_npu.model))
    fake_npu.install_builds(ODD_SIZE, bands)
    pictures = render_demo_pictures(ODD_SIZE, 6)
    path = write_mlvc(tmp_path / "a.mlvc", pictures, q=50, model=str(package), backend=backend, bands=bands)
    for decoder in (backend, "cpu"):
        with Reader(path, model=str(package), backend=decoder) as reader:
            yield np.array([compute_psnr(frame.picture, pictures[frame.number]) for frame in reader])


@pytest.mark.parametrize(
    ("name", "bands", "backend"), [("mlvc-s", 3, "npu-resident"), ("mlvc", 1, "npu-lite")]
)
def test_an_npu_recording_decodes_on_the_cpu(fake_npu, tmp_path, name, bands, backend):
    npu_psnr, cpu_psnr = measure_cross_decoding(fake_npu, tmp_path, name, bands, backend)
    assert npu_psnr.min() > 24
    assert np.abs(npu_psnr - cpu_psnr).max() < 0.1


@pytest.mark.toolkit
@pytest.mark.parametrize("name", ["mlvc-s", mark_long("mlvc")])
def test_a_simulator_recording_decodes_on_the_cpu(simulated_npu, tmp_path, name):
    npu_psnr, cpu_psnr = measure_cross_decoding(simulated_npu, tmp_path, name, 1, "npu-resident")
    assert npu_psnr.min() > 24
    assert np.abs(npu_psnr - cpu_psnr).max() < 0.1


@pytest.mark.toolkit
@pytest.mark.parametrize(("name", "limit"), [("mlvc-s", 25e6), ("mlvc", 68e6)])
def test_the_encoder_compiles_within_its_cycles_with_no_cpu_operator_or_warning(toolkit, name, limit):
    model, size = create_mlvc_model(name), Size(640, 368)
    compiled = compile_graph(
        toolkit, lowering.lower_model(model, "encoder", size), get_stamps(model, "encoder", size, 1)[0]
    )
    assert compiled.cycles <= limit
