"""Builds a model package from MLVC's weights and tables."""

from dataclasses import replace

import numpy as np
import onnx

from mlvcd.codec.gop import KEYFRAME
from mlvcd.codec.leaky_bucket import MICROSOFT_CURVES
from mlvcd.errors import FormatError, ModelError
from mlvcd.model.graph import Arrays, GraphBuilder, Value
from mlvcd.model.mlvc.folding import adapt_to_blocks, fold_weights
from mlvcd.model.mlvc.layout import VARIANTS, Variant, get_checkpoint_shapes
from mlvcd.model.mlvc.network import MlvcNetwork
from mlvcd.model.mlvc.tables import build_gaussian_tables, build_z_tables, join_tables
from mlvcd.model.package import Model, ModelManifest, compute_model_id
from mlvcd.units.limits import MAX_Q
from mlvcd.units.size import Size

Q_SHIFT = (8, 0, 4, 0, 4, 0, 4, 0)
GAINS = ("q_encoder", "q_decoder", "q_feature", "q_recon")


def _create_network(variant: Variant, weights: Arrays) -> MlvcNetwork:
    graph = GraphBuilder(weights)
    reference = graph.add_input("ref_feature", 2 * variant.feature, 8, np.float16)
    return MlvcNetwork(graph, variant, graph.cast(reference, np.float32))


def _output_reference(graph: GraphBuilder, reference: Value) -> None:
    graph.add_output("feature", graph.cast(reference, np.float16), np.float16)


def build_graphs(variant: Variant, exported: Arrays) -> tuple[GraphBuilder, GraphBuilder]:
    """Return the encoder graph and the decoder graph."""
    weights = adapt_to_blocks(exported)
    weights |= {f"q.{name}": weights[name] for name in GAINS}
    encoder, decoder = _create_network(variant, weights), _create_network(variant, weights)
    symbols, reference = encoder.encode(encoder.graph.add_blocks_input("x"))
    _output_reference(encoder.graph, reference)
    for name, tensor in symbols.items():
        encoder.graph.add_output(name, tensor)
    y_shape = variant.latent // 2, 16
    shapes = {"z": (variant.latent, 16 * variant.cell), "y0": y_shape, "y1": y_shape}
    inputs = {name: decoder.graph.add_input(name, *shape) for name, shape in shapes.items()}
    reference = decoder.decode(inputs)
    decoder.graph.add_blocks_output("x_hat", decoder.render_picture(reference))
    _output_reference(decoder.graph, reference)
    return encoder.graph, decoder.graph


def replace_tables(model: Model, gaussian: Arrays, z: Arrays) -> Model:
    """Return `model` with these probability tables, and the id that results from them."""
    constants = onnx.load_model_from_string(model.decoder_graph).graph.initializer
    decoding = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in constants}
    decoding |= {name: rows for name, rows in model.rows.items() if name != "q_encoder"}
    tables = join_tables([gaussian, z])
    model = replace(model, id=compute_model_id(model.manifest, decoding, tables), table_arrays=tables)
    try:
        payload = model.create_payload_coder(Size(64, 64))
        payload.pack(payload.create_symbols(), KEYFRAME, MAX_Q)
    except FormatError as error:
        raise ModelError(str(error)) from None
    return model


def build_mlvc_model(name: str, variant: Variant, exported: Arrays, gaussian: Arrays, z: Arrays) -> Model:
    with np.errstate(over="ignore"):
        for key, array in exported.items():
            if not np.isfinite(array.astype("f2")).all():
                raise ModelError(f"{key} holds values that are not numbers, or are too large for fp16")
    channels = variant.feature
    payload_format = f"hyperprior-{variant.latent}"
    manifest = ModelManifest(name, payload_format, 2 * channels, channels, Q_SHIFT, 0, 0, MICROSOFT_CURVES)
    rows = {gain: exported[gain].astype(np.float16).astype(np.float32)[..., 0, 0] for gain in GAINS}
    encoder, decoder = build_graphs(variant, exported)
    model = Model(0, manifest, rows, {}, decoder.serialize("decoder"), encoder.serialize("encoder"))
    return replace_tables(model, gaussian, z)


def detect_variant(checkpoint: Arrays) -> Variant:
    """Raises `ModelError` unless the keys and shapes are exactly those of a published variant."""
    shapes = {name: array.shape for name, array in checkpoint.items()}
    variant = max(VARIANTS, key=lambda variant: len(get_checkpoint_shapes(variant).items() & shapes.items()))
    expected = get_checkpoint_shapes(variant)
    errors = [f"missing tensor {name}" for name in expected if name not in shapes]
    errors += [f"unexpected tensor {name[:80]}" for name in shapes if name not in expected]
    errors += [f"{n} is {shapes[n]}, not {s}" for n, s in expected.items() if shapes.get(n, s) != s]
    if errors:
        more = f", and {len(errors) - 1} more tensors differ" if len(errors) > 1 else ""
        raise ModelError(f"not a checkpoint of MLVC or MLVC-S: {errors[0]}{more}")
    return variant


def convert_checkpoint(checkpoint: Arrays, name: str | None = None, suffix: str = "") -> Model:
    variant, prefix = detect_variant(checkpoint), "bit_estimator_z."
    estimator = {k.removeprefix(prefix): array for k, array in checkpoint.items() if k.startswith(prefix)}
    if not all(np.isfinite(array).all() for array in estimator.values()):
        raise ModelError("bit_estimator_z holds values that are not numbers")
    exported, name = fold_weights(variant, checkpoint), name or variant.name + suffix
    return build_mlvc_model(name, variant, exported, build_gaussian_tables(), build_z_tables(estimator))
