"""Conformance with other implementations: rkvc's rANS coder, and the prototype that trained the model."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mlvcd import FormatError, Picture, Reader
from mlvcd.codec import rans
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.gop import Gop
from mlvcd.inference.cpu import ort
from mlvcd.model.catalog import LEGACY_MODELS
from mlvcd.model.dash.build import SYMBOL_SHAPES, build_encoder_graph, read_bundled_arrays
from mlvcd.model.dash.network import DashNetwork
from mlvcd.model.graph import GraphBuilder
from mlvcd.model.package import TABLE_ARRAYS, get_package_name, pack_model, read_arrays, read_package
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.units.size import Size
from support.codec_helpers import decode_values, encode_values
from support.common import create_cpu_encoder, get_last_reference, mark_long, unpack_i420, write_mlvc

VECTOR_SIZE = Size(96, 64)


def load_vectors(data, name):
    return json.loads((data / "vectors" / name).read_text())


def merge_parts(sets, parts):
    """Return the concatenated table sets, and the table indices and values of all `parts`."""
    tables = rans.RansTables(*(np.concatenate([each[key] for each in sets.values()]) for key in TABLE_ARRAYS))
    starts = dict(zip(sets, np.cumsum([0, *(len(s["pmf_lengths"]) for s in sets.values())]), strict=False))
    indices = [int(starts[part["table"]] + index) for part in parts for index in part["indices"]]
    return tables, indices, [value for part in parts for value in part["values"]]


def test_rans_matches_the_rkvc_vectors(data):
    vectors = load_vectors(data, "rans-cases.json")
    sets = {**vectors["tables"], "gaussian": load_vectors(data, "gaussian-pmf.json")}
    # Other coders skip or clamp out-of-range table indices, which no valid frame has.
    cases = {case["name"]: case for case in vectors["cases"] if case["name"] != "index_skip_and_clamp"}
    for name, case in cases.items():
        tables, indices, values = merge_parts(sets, case["parts"])
        assert encode_values(tables, indices, values).hex() == case["hex"], name
        assert decode_values(tables, indices, bytes.fromhex(case["hex"])) == values, name
    tables, indices, _ = merge_parts(sets, cases["three_parts"]["parts"])
    assert vectors["invalid"]
    for case in vectors["invalid"]:
        with pytest.raises(FormatError):
            decode_values(tables, indices, bytes.fromhex(case["hex"]))


@pytest.mark.parametrize("index", [0, 1])
def test_rans_matches_whole_frames_of_the_published_models(data, index):
    frame = load_vectors(data, "frames.json")[index]
    channels, rows, columns = frame["z_shape"]
    z_indices = (frame["q_index"] * channels + np.arange(channels)).repeat(rows * columns)
    tables, indices, values = merge_parts(
        {"z": frame["z_tables"], "gaussian": load_vectors(data, "gaussian-pmf.json")},
        [
            {"table": "z", "indices": z_indices, "values": frame["z"]},
            *({"table": "gaussian", "indices": frame[f"s{n}"], "values": frame[f"y{n}"]} for n in (0, 1)),
        ],
    )
    assert encode_values(tables, indices, values).hex() == frame["hex"]
    assert decode_values(tables, indices, bytes.fromhex(frame["hex"])) == values


@pytest.fixture(scope="module")
def vector(data):
    with np.load(data / "model" / "vector.npz") as arrays:
        return dict(arrays)


@pytest.fixture(scope="module")
def weights(data):
    return read_arrays((data / "model" / "weights.npz").read_bytes())


@pytest.fixture(scope="module")
def model(weights):
    """The prototype's model: the legacy decoder package, and the current encoder graph with its weights."""
    encoder = build_encoder_graph({**read_bundled_arrays("weights"), **weights}).serialize("encoder")
    return replace(read_package(LEGACY_MODELS / "model-e76b4bc5.zip"), encoder_graph=encoder)


def get_symbols(vector, n):
    return np.concatenate([vector[f"{name}{n}"].ravel() for name in SYMBOL_SHAPES])


def test_payload_coder_matches_the_vector(model, vector):
    payload = model.create_payload_coder(VECTOR_SIZE)
    for n in range(6):
        assert payload.pack(get_symbols(vector, n), n == 0, 0) == vector[f"payload{n}"].tobytes()
        assert np.array_equal(
            payload.unpack(vector[f"payload{n}"].tobytes(), n == 0, 0), get_symbols(vector, n)
        )


def test_float32_decoder_matches_the_vector_features(model, weights, vector):
    graph = GraphBuilder(weights)
    symbols = {name: graph.add_input(name, *shape) for name, shape in SYMBOL_SHAPES.items()}
    graph.add_output(
        "feature", DashNetwork(graph, graph.add_input("ref_feature", 96, 8)).decode(symbols).reference
    )
    session = ort.InferenceSession(graph.serialize("float32"), providers=["CPUExecutionProvider"])
    reference = np.zeros((1, 96, 8, 12), np.float32)
    for n, q in enumerate(vector["q_shifted"]):
        feed = {name: vector[f"{name}{n}"][None].astype(np.float32) for name in SYMBOL_SHAPES}
        feed |= {name: model.rows[name][q].reshape(1, -1, 1, 1) for name in ("gain", "step", "motion_step")}
        (reference,) = session.run(None, {"ref_feature": reference, **feed})
        if n == 0:
            reference[:, 80:] = 0
        assert np.abs(reference[0] - vector[f"feature{n}"]).max() < 1e-4


def test_encoder_matches_the_vector_symbols(model, vector):
    encoder, blocks = create_cpu_encoder(model, VECTOR_SIZE, Gop()), create_blocks(VECTOR_SIZE)
    for n in range(6):
        BlockSplitter(VECTOR_SIZE).split_picture(Picture(vector["y"][n, 0], *vector["uv"][n]), blocks)
        frame = encoder.analyze_frame(blocks, 40, encoder.payload.create_symbols())
        assert np.count_nonzero(frame.symbols != get_symbols(vector, n)) <= 8  # of 8,064
        # One rounding difference changes all later frames, so continue from the vector's reference.
        get_last_reference(encoder)[:] = vector[f"feature{n}"]


def read_prototype_frames(path):
    """The prototype's figures are for frames that OpenCV decoded and scaled in exactly this way."""
    cv2 = pytest.importorskip("cv2")
    video, frames = cv2.VideoCapture(str(path)), []
    for _ in range(60):
        bgr = video.read()[1]
        size = round(bgr.shape[1] * 360 / bgr.shape[0] / 8) * 8, 360
        small = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
        frames.append(unpack_i420(cv2.cvtColor(small, cv2.COLOR_BGR2YUV_I420)))
    return frames


CLIPS = ["drive_cosmos_car.mp4", "drive_solidwhiteright.mp4", "fixed_traffic.mp4", "fixed_vtest.avi"]


@pytest.mark.parametrize(
    ("name", "points"),
    [*((name, [n + 1]) for n, name in enumerate(CLIPS)), *(mark_long(name, range(5)) for name in CLIPS)],
)
def test_bits_and_psnr_match_the_prototype_on_real_footage(model, data, tmp_path, name, points):
    figures = json.loads((data / "model" / "figures.json").read_text())[name]
    frames = read_prototype_frames(data / "footage" / "test" / name)
    (package := tmp_path / get_package_name(model.id)).write_bytes(pack_model(model))
    for point in points:
        q, (expected_bpp, expected_psnr) = figures["q"][point], figures["bits_per_pixel_and_psnr"][point]
        path = write_mlvc(tmp_path / "a.mlvc", frames, q=q, gop=0, model=str(package))
        with Reader(path) as reader:
            actual_psnr = np.mean([compute_psnr(frame.picture, frames[frame.number]) for frame in reader])
        bits = 8 * (path.stat().st_size - 64) / (60 * frames[0].y.size)
        print(
            f"{name} q {q}: bits {bits / expected_bpp - 1:+.2%}, PSNR {actual_psnr - expected_psnr:+.3f} dB"
        )
        assert bits == pytest.approx(expected_bpp, rel=0.01)
        assert actual_psnr == pytest.approx(expected_psnr, abs=0.05)
