"""Imports Microsoft's ONNX export, from a directory for one picture size or from a tar bundle."""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from mlvcd.codec.blocks import create_blocks
from mlvcd.codec.references import ZERO_SLOT, InferenceRequest
from mlvcd.errors import MlvcdError, ModelError, describe_error
from mlvcd.inference.cpu import create_cpu_network, create_onnx_session
from mlvcd.model.mlvc.build import build_mlvc_model
from mlvcd.model.mlvc.folding import create_chroma_upsampler
from mlvcd.model.mlvc.layout import VARIANTS
from mlvcd.model.package import Model
from mlvcd.tools.importers.onnx_weights import extract_weights
from mlvcd.tools.importers.table_files import read_tables
from mlvcd.units.limits import DEFAULT_Q
from mlvcd.units.size import Size

type NamedArrays = dict[str, NDArray[Any]]

MAX_BUNDLE_BYTES, MAX_BUNDLE_MEMBERS = 1_000_000_000, 200
EXPORTED_SYMBOL_NAMES = {"z": "z_raw", "y0": "y_raw_0", "y1": "y_raw_1"}
# Relative errors. The exported graphs compute mostly in fp16, and a mismatched layer gives about 1.
MAX_OUTPUT_ERROR, MAX_SYMBOL_ERROR = 0.05, 0.3


def _extract_bundle(bundle: Path, directory: Path) -> None:
    """Extract only regular files, and by base name, so that no member can escape `directory`."""
    total_bytes = 0
    with tarfile.open(bundle) as archive:
        for index, member in enumerate(archive):
            total_bytes += member.size
            if total_bytes > MAX_BUNDLE_BYTES or index > MAX_BUNDLE_MEMBERS:
                raise ModelError(f"the bundle exceeds {MAX_BUNDLE_BYTES} bytes or {MAX_BUNDLE_MEMBERS} files")
            if member.isfile() and (source := archive.extractfile(member)):
                with (directory / Path(member.name).name).open("wb") as file:
                    shutil.copyfileobj(source, file)


def _verify_hashes(directory: Path) -> None:
    manifest = directory / "bundle_manifest.json"
    for entry in json.loads(manifest.read_bytes())["model_registry"].values() if manifest.exists() else ():
        names = [Path(name).name for name in (entry["model_path"], entry.get("weights_path")) if name]
        content = b"".join((directory / name).read_bytes() for name in names)
        if hashlib.sha256(content).hexdigest() != entry["sha256"]:
            raise ModelError(f"{' or '.join(names)} is damaged: the SHA-256 does not match {manifest.name}")


def _get_input_shape(model: onnx.ModelProto, name: str) -> list[int]:
    (tensor,) = (tensor for tensor in model.graph.input if tensor.name == name)
    return [dim.dim_value for dim in tensor.type.tensor_type.shape.dim]


class _ExportedGraph:
    """Runs an exported graph on CHW tensors, whether the graph's own layout is NCHW or NHWC."""

    def __init__(self, model: onnx.ModelProto, size: Size) -> None:
        self._session = create_onnx_session(model.SerializeToString(), size, 0)

    def run_inference(self, inputs: NamedArrays, output_shapes: dict[str, tuple[int, ...]]) -> NamedArrays:
        feed = {"q_index_shifted": np.array([DEFAULT_Q], np.int32)}
        for tensor in self._session.get_inputs():
            if (array := inputs.get(tensor.name)) is not None:
                array = array if list(array.shape) == tensor.shape[1:] else array.transpose(1, 2, 0)
                feed[tensor.name] = array[None].astype(np.float16 if "float16" in tensor.type else np.float32)
        outputs = zip(output_shapes.items(), self._session.run(list(output_shapes), feed), strict=True)
        return {name: x if x.shape == shape else x.transpose(2, 0, 1) for (name, shape), (x,) in outputs}


def _is_close(actual: NDArray[Any], expected: NDArray[Any], max_error: float) -> bool:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return bool(np.linalg.norm(actual - expected) <= max_error * np.linalg.norm(expected))


def _verify_outputs(model: Model, size: Size, encoder: _ExportedGraph, decoder: _ExportedGraph) -> None:
    """Compare `model` with the exported graphs on a keyframe and a P frame."""
    encoder_network, decoder_network = (
        create_cpu_network(model, "encoder", size),
        create_cpu_network(model, "decoder", size),
    )
    encoder_engine, decoder_engine = encoder_network.engines[0], decoder_network.engines[0]
    blocks, symbols = encoder_network.get_band_views(
        0, create_blocks(size), model.create_payload_coder(size).create_symbols()
    )
    (rows, columns, _), rng = blocks.shape, np.random.default_rng(0)
    for request in (
        InferenceRequest(ZERO_SLOT, 0, DEFAULT_Q, DEFAULT_Q, False),
        InferenceRequest(0, 1, DEFAULT_Q, DEFAULT_Q, False),
    ):
        blocks[:] = rng.integers(40, 180, (rows, columns, 1)) + rng.integers(0, 40, blocks.shape)
        yuv444_blocks = (blocks @ create_chroma_upsampler().T / 255).reshape(rows, columns, 3, 8, 8)
        pixels = yuv444_blocks.transpose(2, 0, 3, 1, 4).reshape(3, *size[::-1])
        reference = {"ref_feature": encoder_engine.get_reference(request.source)}
        encoder_engine.encode(request, blocks, symbols)
        decoder_engine.decode(request, symbols, blocks)
        latents = {EXPORTED_SYMBOL_NAMES[name]: tensor for name, tensor in symbols.items()}
        feature = decoder_engine.get_reference(request.target)
        encoded = encoder.run_inference({"x": pixels, **reference}, {k: x.shape for k, x in latents.items()})
        decoded = decoder.run_inference(
            latents | reference, {"x_hat": pixels.shape, "feature": feature.shape}
        )
        luma = 255 * decoded["x_hat"][0].astype(np.float64).reshape(rows, 8, columns, 8).transpose(0, 2, 1, 3)
        if not (
            _is_close(latents["y_raw_0"], encoded["y_raw_0"], MAX_SYMBOL_ERROR)
            and _is_close(feature, decoded["feature"], MAX_OUTPUT_ERROR)
            and _is_close(blocks[..., :64], luma.reshape(rows, columns, 64), MAX_OUTPUT_ERROR)
        ):
            raise ModelError("the outputs of the exported graphs differ from MLVC's with the same weights")


def _import_directory(directory: Path, name: str | None, suffix: str) -> Model:
    paths = [
        path for depth in range(4) for path in sorted(directory.glob("*/" * depth + "MLVCEncoder*.onnx"))
    ]
    if not paths:
        raise ModelError("no MLVCEncoder.onnx found")
    if len({path.parent.parent.parent for path in paths}) > 1:
        raise ModelError(f"several models found; specify the directory of one, such as {paths[0].parent}")
    path, tag = paths[0], paths[0].stem.removeprefix("MLVCEncoder")
    _verify_hashes(path.parent)
    encoder, decoder = onnx.load(path), onnx.load(path.with_name(f"MLVCDecoder{tag}.onnx"))
    table_paths = (
        (path.with_name(f"{stem}{tag}.json"), path.with_name(f"{stem}.json"))
        for stem in ("gaussian_pmf", "bit_estimator_pmf")
    )
    tables = dict(read_tables(tagged if tagged.exists() else shared) for tagged, shared in table_paths)
    (variant,) = (variant for variant in VARIANTS if _get_input_shape(decoder, "z_raw")[1] == variant.latent)
    weights = extract_weights(variant, encoder, decoder)
    model = build_mlvc_model(name or variant.name + suffix, variant, weights, tables["gaussian"], tables["z"])
    height, width = (side for side in _get_input_shape(encoder, "x")[1:] if side != 3)
    size = Size(width, height).check_limits()
    _verify_outputs(model, size, _ExportedGraph(encoder, size), _ExportedGraph(decoder, size))
    return model


def import_onnx_export(path: Path, name: str | None, suffix: str) -> Model:
    try:
        if path.is_dir():
            return _import_directory(path, name, suffix)
        with TemporaryDirectory(prefix="mlvcd-") as directory:
            _extract_bundle(path, Path(directory))
            return _import_directory(Path(directory), name, suffix)
    except MlvcdError:
        raise
    except Exception as error:  # onnx, onnxruntime, protobuf and tarfile share no exception base class
        raise ModelError(f"not a valid ONNX export of MLVC: {describe_error(error)[:200]}") from None
