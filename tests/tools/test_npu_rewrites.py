"""The lowered graph computes the same function as the model's graph."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.references import ZERO_SLOT, InferenceRequest
from mlvcd.errors import ModelError
from mlvcd.inference.cpu import create_cpu_network, ort
from mlvcd.model.package import ROLES
from mlvcd.tools.npu_compiler import lowering, rewrites
from mlvcd.tools.npu_compiler.lowering import lower_model
from mlvcd.tools.npu_compiler.profile import LayerCost, parse_profile
from support.common import SIZE
from support.fake_npu import get_lowered_graph, get_shapes

REQUEST = InferenceRequest(ZERO_SLOT, 0, 30, 50, False)


def create_inputs(graph, model, **overrides):
    """Uses the gain rows of `REQUEST`. Inputs not in `overrides` are random, with a seed from their name."""
    inputs = {}
    for name, shape in get_shapes(onnx.load_model_from_string(graph).graph.input).items():
        rng = np.random.default_rng(list(name.encode()))
        if name in overrides:
            values = overrides[name]
        elif name in model.rows:
            values = model.rows[name][REQUEST.get_row(name)]
        else:
            mean, deviation = {"x": (1.125, 0.003), "ref_memory": (0, 0.3), "token": (1030, 0)}.get(
                name, (0, 0.003)
            )
            values = rng.normal(mean, deviation, shape)
        inputs[name] = values.astype(np.float32).reshape(shape)
    return inputs


def run_graph(graph, inputs):
    session = ort.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return dict(
        zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
    )


@pytest.mark.parametrize("rule", rewrites.RULES, ids=lambda rule: rule.__name__)
def test_each_rule_applies_and_keeps_the_function(model, monkeypatch, rule):
    index, graphs = rewrites.RULES.index(rule), []
    for rules in (rewrites.RULES[:index], rewrites.RULES[: index + 1]):
        monkeypatch.setattr(lowering, "RULES", rules)
        graphs.append(lower_model(model, "encoder", SIZE))
    assert graphs[0] != graphs[1]
    before, after = (run_graph(graph, create_inputs(graph, model)) for graph in graphs)
    for name, expected in before.items():
        assert np.abs(after[name] - expected).max() < (0.02 if expected.max() > 1000 else 0.002), name


def test_the_lowered_decoder_matches_the_cpu_decoder_in_float32(model, pictures):
    encoder, blocks = create_cpu_network(model, "encoder", SIZE), create_blocks(SIZE)
    decoder, symbols = (
        create_cpu_network(model, "decoder", SIZE),
        model.create_payload_coder(SIZE).create_symbols(),
    )
    (engine,) = decoder.engines
    for index, picture in enumerate(pictures[:6]):
        request = InferenceRequest(
            (index - 1) % 3 if index else ZERO_SLOT, index % 3, REQUEST.quality_row, REQUEST.key_row, False
        )
        BlockSplitter(SIZE).split_picture(picture, blocks)
        encoder.encode(request, blocks, symbols)
        decoder.decode(request, symbols, blocks)
        source = engine.get_reference(request.source)
        inputs = {
            name: tensor + 1536 for name, tensor in decoder.get_band_views(0, blocks, symbols)[1].items()
        }
        graph = get_lowered_graph("decoder", SIZE)
        outputs = run_graph(
            graph, create_inputs(graph, model, ref_feature=source[:80], ref_memory=source[80:], **inputs)
        )
        reference = np.concatenate([outputs["feature"][0], outputs["memory"][0]])
        assert np.allclose(
            reference, engine.get_reference(request.target), rtol=1e-3, atol=2e-4
        )  # the CPU's is fp16
        assert np.abs(outputs["x_hat"][0].transpose(1, 2, 0) - 1024 - blocks).max() < 0.6


@pytest.mark.parametrize("role", ROLES)
def test_no_operator_is_left_that_is_slow_or_runs_on_the_cpu(role):
    model = onnx.load_model_from_string(get_lowered_graph(role, SIZE))
    onnx.checker.check_model(model, full_check=True)
    allowed = {"Abs", "Add", "Clip", "Conv", "ConvTranspose", "Mul", "Relu", "Resize", "Slice"}
    allowed |= {"Pad", "Sub"} if role == "decoder" else set()  # once each, in its filter
    assert {node.op_type for node in model.graph.node} <= allowed


@pytest.mark.parametrize("role", ROLES)
def test_all_convolution_weights_are_constants(role):
    """Weights given at run time are reported wrong on a board (rockchip-linux/rknn-toolkit2#133)."""
    graph = onnx.load_model_from_string(get_lowered_graph(role, SIZE)).graph
    weights = {node.input[1] for node in graph.node if node.op_type.startswith("Conv")}
    assert weights
    assert weights <= {tensor.name for tensor in graph.initializer}


def test_an_unsupported_graph_is_rejected(model):
    for graph in (model.encoder_graph, b""):
        with pytest.raises(ModelError, match=r"the decoder of model dash .* cannot be rewritten"):
            lower_model(replace(model, decoder_graph=graph), "decoder", SIZE)


LOG = """
D RKNN: [17:17:09.293]      Network Layer Information Table
D RKNN: [17:17:09.293] ID OpType  DataType Target InputShape OutputShape Cycles(DDR/NPU/Total) RW(KB) FullName
D RKNN: [17:17:09.293] 0  InputOperator FLOAT16 CPU \\ (1,96,46,80)  0/0/0  0  InputOperator:x
D RKNN: [17:17:09.293] 1  ConvAdd FLOAT16 NPU (1,96,46,80),(80,96,1,1),... (1,80,46,80) 90/73/90 705 Conv:a
D RKNN: [17:17:09.293] 2  Resize FLOAT16 NPU (1,64,23,40),(1),(4) (1,64,46,80) 0/0/0 115 Resize:b
D RKNN: [17:17:09.293] 3  Mul FLOAT16 NPU (1,80,46,80),(1,80,1,1) (1,80,46,80) 0/0/0 575 Mul:c
D RKNN: [17:17:09.293] 4  Round FLOAT16 CPU (1,80,46,80) (1,80,46,80) 0/0/0 575 Round:d
D RKNN: [17:17:09.321]      Feature Tensor Information Table
D RKNN: [17:17:09.321] 6 Conv x FLOAT16 NC1HWC2 (1,96,46,80)
"""


def test_the_layer_table_is_parsed_and_missing_cycles_are_estimated():
    assert parse_profile(LOG) == [
        LayerCost("a", "ConvAdd", "NPU", "(1,80,46,80)", 705, 90),
        LayerCost("b", "Resize", "NPU", "(1,64,46,80)", 115, round(5 * 115 * 1024 / 12.06)),
        LayerCost("c", "Mul", "NPU", "(1,80,46,80)", 575, round(575 * 1024 / 12.06)),
        LayerCost("d", "Round", "CPU", "(1,80,46,80)", 575, 0),
    ]
    with pytest.raises(ModelError, match=r"cannot parse this row .* ConvAdd"):
        parse_profile(LOG.replace("90/73/90", "90"))
    with pytest.raises(ModelError, match="no table"):
        parse_profile("")
