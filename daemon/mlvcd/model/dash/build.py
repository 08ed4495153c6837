"""Builds the `dash` package from its weights."""

import tomllib
import zlib
from functools import cache
from importlib.resources import files
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from mlvcd.codec.references import QUALITY_ROWS
from mlvcd.errors import ModelError
from mlvcd.model.dash.network import FEATURE_CHANNELS, MEMORY_CHANNELS, DashNetwork
from mlvcd.model.dash.post_filter import apply_post_filter
from mlvcd.model.graph import Arrays, GraphBuilder, Value
from mlvcd.model.package import Model, ModelManifest, compute_model_id, read_arrays

SYMBOL_SHAPES = {"motion": (16, 16), "broad": (64, 16), "detail": (64, 8)}  # channels, scale


def _create_network(graph: GraphBuilder) -> DashNetwork[Value]:
    reference = graph.add_input("ref_feature", FEATURE_CHANNELS + MEMORY_CHANNELS, 8, np.float16)
    return DashNetwork(graph, graph.cast(reference, np.float32))


def _fold_normalization(weights: Arrays) -> Arrays:
    """Fold level / 255 - 0.5 into the first convolution, and its inverse into the last."""
    basis, picture = (weights[f"{layer}.weight"].astype(np.float32) for layer in ("basis", "fold"))
    return {
        **weights,
        "basis.weight": basis / 255,
        "basis.bias": basis.sum((1, 2, 3), np.float64).astype(np.float32) * -0.5,  # exact on any machine
        "fold.weight": picture * 255,
        "fold.bias": np.full(len(picture), 127.5, np.float32),
    }


def build_encoder_graph(weights: Arrays) -> GraphBuilder:
    graph = GraphBuilder(_fold_normalization(weights))
    symbols, frame = _create_network(graph).encode(graph.add_blocks_input("x"))
    graph.add_output("feature", graph.cast(frame.reference, np.float16), np.float16)
    for name, tensor in symbols.items():
        graph.add_output(name, tensor)
    return graph


def build_decoder_graph(weights: Arrays) -> GraphBuilder:
    graph = GraphBuilder(_fold_normalization(weights))
    symbols = {name: graph.add_input(name, *shape) for name, shape in SYMBOL_SHAPES.items()}
    frame = _create_network(graph).decode(symbols)
    # Render from the stored fp16 reference, so that a static scene gives bit-identical pictures.
    stored = graph.cast(frame.reference, np.float16)
    frame = frame._replace(reference=graph.cast(stored, np.float32))
    graph.add_blocks_output("x_hat", apply_post_filter(graph, frame))
    graph.add_output("feature", stored, np.float16)
    return graph


def compute_gains(weights: Arrays) -> Arrays:
    """Interpolate each gain's logarithm linearly in q, from the stored values at q 0 and q 63."""
    ratio = np.arange(QUALITY_ROWS)[:, None] / 63
    return {
        name.removeprefix("q."): np.exp(ends[0] * (1 - ratio) + ends[1] * ratio).astype(np.float32)
        for name, ends in weights.items()
        if name.startswith("q.")
    }


def build_dash_model(manifest: ModelManifest, weights: Arrays, tables: Arrays) -> Model:
    decoder = build_decoder_graph(weights)
    decoder_weights = {name: weights[name] for name in decoder.used_weights & weights.keys()}
    return Model(
        compute_model_id(manifest, decoder_weights, tables),
        manifest,
        compute_gains(weights),
        tables,
        decoder.serialize("decoder"),
        build_encoder_graph(weights).serialize("encoder"),
    )


def read_bundled_arrays(name: str) -> Arrays:
    return read_arrays((files("mlvcd.model.dash") / f"{name}.npz").read_bytes())


def read_trained_arrays(directory: Path, name: str) -> Arrays:
    """Read a training run's arrays, and check their names and shapes against the bundled model's."""
    path = directory / f"{name}.npz"
    try:
        arrays = read_arrays(path.read_bytes())
    except EOFError, TypeError, ValueError, BadZipFile, zlib.error:
        raise ModelError(f"{path} is damaged") from None
    expected = read_bundled_arrays(name)
    fixed_shape = expected.keys() - {"pmf_table"}
    if arrays.keys() != expected.keys() or any(arrays[k].shape != expected[k].shape for k in fixed_shape):
        raise ModelError(f"{path} has array names or shapes that do not match this version's network")
    return arrays


@cache
def load_bundled_model() -> Model:
    manifest = ModelManifest.parse(
        tomllib.loads((files("mlvcd.model.dash") / "manifest.toml").read_text("utf-8"))
    )
    return build_dash_model(manifest, read_bundled_arrays("weights"), read_bundled_arrays("tables"))
