"""Model packages: zip files with ONNX graphs, quality rows, probability tables and a manifest."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from mlvcd.codec.bands import split_into_bands
from mlvcd.codec.blocks import ALIGNMENT, pad_size
from mlvcd.codec.group_sums import CONTEXT_COUNT, GroupSumCoder, create_default_context_map
from mlvcd.codec.hyperprior import HyperpriorCoder
from mlvcd.codec.leaky_bucket import MICROSOFT_CURVES, RateCurve, RateCurves
from mlvcd.codec.payload import PayloadCoder
from mlvcd.codec.rans import RansTables
from mlvcd.codec.references import QUALITY_ROWS, QualityOffsets
from mlvcd.errors import FormatError, ModelError, UsageError, describe_error
from mlvcd.model.graph import Arrays
from mlvcd.units.formatting import format_model_id
from mlvcd.units.limits import check_range
from mlvcd.units.size import Size
from mlvcd.util.text import escape_controls

PACKAGE_FORMAT = 1
MAX_PACKAGE_BYTES = 256_000_000
TABLE_ARRAYS = ("pmf_lengths", "pmf_offsets", "pmf_table")
CONTEXT_MAP_ARRAY = "choices"
# By payload kind: channels of z, latents per z position along each axis, and latent channels per scale.
HYPERPRIORS = {"hyperprior-48": (48, 4, 4), "hyperprior-128": (128, 8, 2)}
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, RuntimeError)
_CONTENT_ERRORS = (DecodeError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

type Role = Literal["encoder", "decoder"]
ROLES: tuple[Role, ...] = ("encoder", "decoder")


@dataclass(frozen=True)
class ModelManifest:
    """The field names and their order are those of manifest.json, so they are part of the format."""

    name: str
    payload: str
    reference_channels: int
    memory_channels: int  # the trailing channels of the reference
    q_shift: tuple[int, ...]
    reset_period: int
    keyframe_boost: int
    rate: RateCurves
    noise_row: int = 0

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> ModelManifest:
        def read_integer(key: str, maximum: int) -> int:
            return _parse_integer(key, fields[key], maximum)

        channels = read_integer("reference_channels", 1024)
        shift = tuple(_parse_integer("q_shift", n, QUALITY_ROWS) for n in fields["q_shift"]) or (0,)
        return cls(
            escape_controls(str(fields["name"])),
            str(fields["payload"]),
            channels,
            read_integer("memory_channels", channels),
            shift,
            read_integer("reset_period", 1 << 24),
            read_integer("keyframe_boost", QUALITY_ROWS),
            RateCurves(*map(_parse_curve, fields.get("rate", MICROSOFT_CURVES))),
            _parse_integer("noise_row", fields.get("noise_row", 0), 2 * QUALITY_ROWS),
        )


def _parse_integer(name: str, value: object, maximum: int) -> int:
    if not isinstance(value, int):
        raise ValueError(f"{name} must be an integer, not {value!r:.40}")
    return check_range(name, value, 0, maximum)


def _parse_curve(numbers: Iterable[Any]) -> RateCurve:
    curve = RateCurve(*map(float, numbers))
    if not (1e-9 < curve.alpha < 100 and all(-1 < beta < -1e-3 for beta in curve[1:])):
        raise ValueError(f"the rate curve {tuple(curve)} must increase with q")
    return curve


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """The graphs take and return blocks as 8-bit levels (0 to 255), and references in fp16:

    encoder(x, ref_feature, quality rows) -> feature, symbols
    decoder(symbols, ref_feature, quality rows) -> feature, x_hat
    """

    id: int
    manifest: ModelManifest
    rows: Arrays  # by graph input: one row for each shifted q
    table_arrays: Arrays
    decoder_graph: bytes
    encoder_graph: bytes | None = None

    def __repr__(self) -> str:
        return f"{self.manifest.name} ({format_model_id(self.id)})"

    def get_graph(self, role: Role) -> bytes:
        if role == "decoder":
            return self.decoder_graph
        if self.encoder_graph is None:
            raise UsageError(f"this package of model {self} can only decode")
        return self.encoder_graph

    @cached_property
    def tables(self) -> RansTables:
        return RansTables(*(self.table_arrays[name] for name in TABLE_ARRAYS))

    @cached_property
    def context_map(self) -> NDArray[np.int32]:
        """The table index for each context of a group-sum payload."""
        kind = self.manifest.payload
        if kind not in ("group-sums", "group-contexts"):
            raise FormatError(f"the model's payload kind {kind!r} is unknown to this version of mlvcd")
        stored = self.table_arrays.get(CONTEXT_MAP_ARRAY, np.zeros(0))
        context_map = create_default_context_map() if kind == "group-sums" else stored
        if (
            context_map.shape != (CONTEXT_COUNT,)
            or context_map.dtype.kind not in "iu"
            or not 0 <= context_map.min() <= context_map.max() < self.tables.count
        ):
            raise FormatError("the model lacks a probability table for some of its contexts")
        return context_map.astype(np.int32)

    @property
    def is_microsoft_model(self) -> bool:
        return self.manifest.payload in HYPERPRIORS

    def create_payload_coder(self, size: Size, bands: int = 1) -> PayloadCoder:
        kind, columns = self.manifest.payload, pad_size(size).width // ALIGNMENT
        rows = [band.size.height // ALIGNMENT for band in split_into_bands(size, bands)]
        if kind in HYPERPRIORS:
            return HyperpriorCoder(self.tables, rows, columns, *HYPERPRIORS[kind])
        return GroupSumCoder(self.tables, self.context_map, sum(rows), columns)

    def get_band_shapes(self, size: Size, bands: int) -> list[dict[str, tuple[int, int, int]]]:
        return [self.create_payload_coder(band.size).shapes for band in split_into_bands(size, bands)]

    def get_quality_offsets(self, q_shift: bool = True) -> QualityOffsets:
        return QualityOffsets(self.manifest.q_shift if q_shift else (0,), self.manifest.reset_period)


def compute_model_id(manifest: ModelManifest, decoder_weights: Arrays, tables: Arrays) -> int:
    """Hash what determines decoding. Only stored numbers go in, so every machine finds the same id."""
    digest = hashlib.sha256(json.dumps([manifest.payload, manifest.q_shift, manifest.reset_period]).encode())
    for name, array in sorted({**decoder_weights, **tables}.items()):
        little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
        digest.update(json.dumps([name, little_endian.dtype.str, array.shape]).encode())
        digest.update(little_endian.tobytes())
    return int.from_bytes(digest.digest()[:4], "big")


def read_arrays(data: bytes) -> Arrays:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def get_package_name(model_id: int) -> str:
    return f"model-{format_model_id(model_id)}.zip"


def pack_model(model: Model, with_encoder: bool = True) -> bytes:
    """Serialize `model` for use by any later version. Without the encoder, the package can only decode."""
    manifest = {"format": PACKAGE_FORMAT, "id": format_model_id(model.id), **asdict(model.manifest)}
    buffer = io.BytesIO()
    # Members are opened by name, which dates them 1980: zip cannot hold the 1970 of a clock that is not set.
    # Large weights barely compress, and inflating them would add a second to every start.
    method = zipfile.ZIP_STORED if model.is_microsoft_model else zipfile.ZIP_DEFLATED
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as package:
        files = {"manifest.json": json.dumps(manifest, indent=2).encode()}
        files["decoder.onnx"] = model.decoder_graph
        if with_encoder and model.encoder_graph:
            files["encoder.onnx"] = model.encoder_graph
        for name, content in files.items():
            with package.open(name, "w") as member:
                member.write(content)
        for directory, arrays in (("rows", model.rows), ("tables", model.table_arrays)):
            for name, array in arrays.items():
                with package.open(f"{directory}/{name}.npy", "w") as member:
                    np.save(member, array)
    return buffer.getvalue()


def is_package(path: Path) -> bool:
    with suppress(zipfile.BadZipFile, OSError, RuntimeError, ValueError):
        if path.is_file():
            with zipfile.ZipFile(path) as package:
                return "decoder.onnx" in package.namelist()
    return False


def read_package(path: Path) -> Model:
    try:
        with zipfile.ZipFile(path) as package:
            return _unpack_model(package)
    except (*_ARCHIVE_ERRORS, *_CONTENT_ERRORS) as error:
        raise ModelError(f"{path} is not a usable model package: {describe_error(error)}") from None


def _unpack_model(package: zipfile.ZipFile) -> Model:
    if sum(member.file_size for member in package.infolist()) > MAX_PACKAGE_BYTES:
        raise ValueError(f"the uncompressed size exceeds {MAX_PACKAGE_BYTES} bytes")
    if damaged := package.testzip():
        raise ValueError(f"member {damaged} is damaged")
    fields = json.loads(package.read("manifest.json"))
    if fields["format"] != PACKAGE_FORMAT:
        raise ValueError(f"format {fields['format']} is unknown to this version of mlvcd")

    def read_array(name: str) -> Any:
        return np.load(io.BytesIO(package.read(name)), allow_pickle=False)

    rows = {Path(name).stem: read_array(name) for name in package.namelist() if name.startswith("rows/")}
    if any(row.ndim != 2 or len(row) != QUALITY_ROWS for row in rows.values()):
        raise ValueError(f"each gain array must have {QUALITY_ROWS} quality rows")
    optional = [CONTEXT_MAP_ARRAY] * (f"tables/{CONTEXT_MAP_ARRAY}.npy" in package.namelist())
    tables = {name: read_array(f"tables/{name}.npy") for name in (*TABLE_ARRAYS, *optional)}
    graphs = [package.read("decoder.onnx")]
    graphs += [package.read(name) for name in package.namelist() if name == "encoder.onnx"][:1]
    for graph in graphs:
        _check_self_contained(onnx.load_model_from_string(graph))
    model_id = check_range("id", int(fields["id"], 16), 0, 0xFFFFFFFF)
    return Model(model_id, ModelManifest.parse(fields), rows, tables, *graphs)


def _check_self_contained(model: onnx.ModelProto) -> None:
    """Packages are untrusted input: reject external data, functions and subgraphs, which allow loops."""
    types = onnx.AttributeProto
    allowed = {types.INT, types.INTS, types.FLOAT, types.FLOATS, types.STRING}
    if (
        model.functions
        or model.graph.sparse_initializer
        or any(tensor.data_location != onnx.TensorProto.DEFAULT for tensor in model.graph.initializer)
        or any(attribute.type not in allowed for node in model.graph.node for attribute in node.attribute)
    ):
        raise ValueError("a graph has subgraphs or refers to other files")
