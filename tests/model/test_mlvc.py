"""Microsoft's two networks, their tables and their payload, on synthetic weights."""

import hashlib
import json
import random

import numpy as np
import onnx
import pytest

from mlvcd import FormatError
from mlvcd.codec.blocks import BlockSplitter, create_blocks, join_blocks
from mlvcd.codec.container import Header, Record
from mlvcd.codec.gop import Gop
from mlvcd.codec.hyperprior import HyperpriorCoder
from mlvcd.codec.rans import RansTables
from mlvcd.codec.references import ZERO_SLOT, InferenceRequest
from mlvcd.inference.backends import create_decoder, create_encoder, open_backend, open_decoder_backend
from mlvcd.inference.cpu import create_cpu_network, create_onnx_session, get_free_dimensions
from mlvcd.media.picture import VideoFormat
from mlvcd.model.mlvc import tables
from mlvcd.model.mlvc.layout import get_checkpoint_shapes
from mlvcd.tools.npu_compiler.layers import read_onnx, write_onnx
from mlvcd.units.size import Size
from support.common import flip_bits, render_demo_pictures
from support.synthetic_mlvc import (
    VARIANTS_BY_NAME,
    ExportedGraph,
    count_macs,
    create_checkpoint,
    create_mlvc_model,
)

NAMES = list(VARIANTS_BY_NAME)
UNALIGNED = Size(144, 80)  # neither side is a multiple of z's downsampling factor
# Parameters, tensors, and multiplications per pixel of the encoder and the decoder at 640x368.
PUBLISHED = {"mlvc-s": (5_437_270, 275, 45_937, 49_228), "mlvc": (18_316_286, 423, 135_757, 140_493)}


@pytest.mark.parametrize("name", NAMES)
def test_the_keys_and_shapes_are_the_published_ones(data, name):
    keys = json.loads((data / "reference/official-keys.json").read_text())[name]
    assert {key: list(shape) for key, shape in get_checkpoint_shapes(VARIANTS_BY_NAME[name]).items()} == keys


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_multiplications_are_as_published(name):
    weights, size, hidden = create_checkpoint(name), Size(640, 368), VARIANTS_BY_NAME[name].hidden
    counts = [
        count_macs(ExportedGraph(name, role, size).model) / 640 / 368 for role in ("encoder", "decoder")
    ]
    parameter_count, tensor_count, *expected_counts = PUBLISHED[name]
    assert sum(array.size for array in weights.values()) == parameter_count
    assert len(weights) == tensor_count
    assert list(map(round, counts)) == expected_counts
    # mlvcd's encoder reads 4:2:0 directly, and its decoder has an extra layer that averages chroma.
    for role, count, change in zip(
        ("encoder", "decoder"), counts, (-96 * hidden / 64, 96 * 192 / 64), strict=True
    ):
        fixed = write_onnx(read_onnx(create_mlvc_model(name).get_graph(role), get_free_dimensions(size)))
        assert count_macs(onnx.load_model_from_string(fixed)) / 640 / 368 == pytest.approx(
            count + change, abs=10
        )


@pytest.mark.parametrize("name", NAMES)
def test_graphs_match_the_independent_implementation(name):
    model, blocks = create_mlvc_model(name), create_blocks(UNALIGNED)
    encoder, decoder = (create_cpu_network(model, role, UNALIGNED) for role in ("encoder", "decoder"))
    sessions = [
        create_onnx_session(ExportedGraph(name, role, UNALIGNED).model.SerializeToString(), UNALIGNED, 0)
        for role in ("encoder", "decoder")
    ]
    _, symbols = encoder.get_band_views(0, blocks, model.create_payload_coder(UNALIGNED).create_symbols())
    requests = (
        InferenceRequest(ZERO_SLOT, 0, 38, 38, False),
        InferenceRequest(0, 1, 5, 38, False),
        InferenceRequest(1, 2, 71, 38, False),
    )
    for request, picture in zip(requests, render_demo_pictures(UNALIGNED, 3), strict=True):
        feed = {
            "ref_feature": encoder.engines[0].get_reference(request.source)[None].astype("f4"),
            "q_index_shifted": np.array([request.quality_row], "i4"),
        }
        x = (
            np.stack([picture.y, *(plane.repeat(2, 0).repeat(2, 1) for plane in picture[1:])])[None].astype(
                "f4"
            )
            / 255
        )
        BlockSplitter(UNALIGNED).split_picture(picture, blocks)
        encoder.engines[0].encode(request, blocks, symbols)
        names = {"z_raw": "z", "y_raw_0": "y0", "y_raw_1": "y1"}
        for actual, (expected,) in zip(
            symbols.values(), sessions[0].run(list(names), {"x": x, **feed}), strict=True
        ):
            # A rounding difference in z shifts the nearby y. A wrong graph has a relative error near 1.
            assert np.linalg.norm(actual - expected) < 0.15 * np.linalg.norm(expected)
        assert np.mean(symbols["y1"] != 0) > 0.1
        decoder.engines[0].decode(request, symbols, blocks)
        feed |= {expected: symbols[actual][None].astype("f4") for expected, actual in names.items()}
        (x_hat,), (feature,) = sessions[1].run(["x_hat", "feature"], feed)
        error = np.abs(decoder.engines[0].get_reference(request.target) - feature).max()
        assert error < 0.01 * np.abs(feature).max()
        chroma = x_hat[1:].reshape(2, 40, 2, 72, 2).mean((2, 4))
        assert all(
            np.abs(actual - 255 * expected).max() < 1.5
            for actual, expected in zip(join_blocks(blocks), (x_hat[0], *chroma), strict=True)
        )
        assert x_hat.std() > 0.02


@pytest.mark.parametrize(("name", "bands"), [("mlvc-s", 1), ("mlvc", 1), ("mlvc-s", 3)])
def test_encoder_and_decoder_references_match_for_200_frames(name, bands):
    model, size, gop = create_mlvc_model(name), Size(64, 64 if bands == 1 else 80), Gop(150, 8, 64)
    header = Header(VideoFormat(size, 30), model.id, 30, gop, 0, bands=bands)
    encoder = create_encoder(open_backend(model, "encoder", size, "cpu", bands), gop)
    decoder, blocks = create_decoder(open_decoder_backend(model, header), header), create_blocks(size)
    for number, picture in enumerate(render_demo_pictures(size, 200)):
        BlockSplitter(size).split_picture(picture, blocks)
        frame = encoder.analyze_frame(blocks, 10 + number % 50, encoder.payload.create_symbols())
        decoder.decode(Record(number, frame.q, frame.flags, encoder.pack(frame)))
        assert np.count_nonzero(frame.symbols) > 20
        for actual, expected in zip(encoder.network.engines, decoder.network.engines, strict=True):
            a, b = (
                engine.get_reference(encoder.references.previous).astype("f4")
                for engine in (actual, expected)
            )
            assert np.abs(a - b).max() <= 0.002 * np.abs(a).max()


def test_the_gaussian_tables_are_those_of_microsofts_runtime():
    digest = hashlib.sha256(tables.build_gaussian_tables()["pmf_table"].astype("<i4").tobytes()).hexdigest()
    assert digest == "07e52e88ba489b18e18eaa4a9a3baa7e092b1c3df0ec209a7b0c047c63a01299"


def test_the_quantiser_and_the_z_tables_match_their_vectors(data):
    cases = json.loads((data / "vectors/pmf-cases.json").read_text())
    assert all(
        tables.quantize_pmf(case["masses"]).tolist() == case["frequencies"] for case in cases["quantiser"]
    )
    expected = cases["z_construction"]
    actual = tables.build_z_tables({name: np.array(values) for name, values in expected["params"].items()})
    assert actual["pmf_lengths"].tolist() == expected["pmf_lengths"]
    assert actual["pmf_offsets"].tolist() == expected["pmf_offsets"]
    assert np.abs(actual["pmf_table"] - expected["pmf_table"]).max() <= 2


@pytest.mark.parametrize("number", [0, 1])
def test_rkvcs_payloads_match_in_both_directions(data, number):
    frame = json.loads((data / "vectors/frames.json").read_text())[number]
    both = RansTables(*tables.join_tables([tables.build_gaussian_tables(), frame["z_tables"]]).values())
    payload = HyperpriorCoder(
        both, [frame["height"] // 16], frame["width"] // 16, frame["z_shape"][0], frame["k"], frame["r"]
    )
    symbols = np.array(frame["z"] + frame["y0"] + frame["y1"], np.int16)
    assert (
        payload.shapes
        == create_mlvc_model(frame["model"])
        .create_payload_coder(Size(frame["width"], frame["height"]))
        .shapes
    )
    assert payload.get_scales(symbols[: len(frame["z"])]).tolist() == frame["s0"] + frame["s1"]
    assert payload.pack(symbols, False, frame["q_index"]).hex() == frame["hex"]
    assert np.array_equal(payload.unpack(bytes.fromhex(frame["hex"]), False, frame["q_index"]), symbols)


@pytest.mark.parametrize("bands", [1, 2])
def test_symbols_round_trip_and_corrupt_payloads_do_not(bands):
    payload, rng = create_mlvc_model("mlvc-s").create_payload_coder(UNALIGNED, bands), random.Random(0)
    symbols = (np.random.default_rng(0).standard_cauchy(payload.count).clip(-32768, 32767)).astype(np.int16)
    valid = payload.pack(symbols, False, 63)
    assert np.array_equal(payload.unpack(valid, False, 63), symbols)
    for _ in range(300):
        corrupt = flip_bits(valid, rng.randrange(len(valid)), rng.randrange(1, 256))
        try:
            result = payload.unpack(corrupt[: rng.randrange(2 * len(valid))], False, 63)
        except FormatError:
            result = None
        assert not np.array_equal(result, symbols)
