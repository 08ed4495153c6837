"""Finds the builds that a model needs at a size."""

import hashlib
import logging

import onnx

from mlvcd.codec.bands import split_into_bands
from mlvcd.errors import ModelError
from mlvcd.inference.npu.builds import BuildStamp, find_builds
from mlvcd.inference.npu.runtimes import NetworkSpec
from mlvcd.model.package import Model, Role, get_package_name
from mlvcd.units.formatting import format_model_id
from mlvcd.units.size import Size

log = logging.getLogger(__name__)


def get_stamps(model: Model, role: Role, size: Size, bands: int) -> list[BuildStamp]:
    """The expected stamp of each band's build."""
    digest = _hash_graph(model.get_graph(role))
    return [
        BuildStamp(format_model_id(model.id), role, str(band.size), digest)
        for band in split_into_bands(size, bands)
    ]


def _hash_graph(content: bytes) -> str:
    """Hash nodes and weights, because the serialized bytes may differ between versions of onnx."""
    graph, digest = onnx.load_model_from_string(content).graph, hashlib.sha256()
    for node in graph.node:
        attributes = [
            (attribute.name, onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute
        ]
        digest.update(repr([node.op_type, *node.input, *node.output, *sorted(attributes)]).encode())
    for tensor in graph.initializer:
        digest.update(onnx.numpy_helper.to_array(tensor).tobytes())
    return digest.hexdigest()[:16]


def find_network_spec(model: Model, role: Role, size: Size, bands: int) -> NetworkSpec:
    stamps = get_stamps(model, role, size, bands)
    rejections: list[str] = []
    builds = find_builds(set(stamps), rejections)
    if builds.keys() < set(stamps):
        not_compiled = f"the {role} is not compiled for {size} in {bands} band{'s' * (bands > 1)}"
        cause = rejections[0] if rejections else not_compiled
        name = model.manifest.name if model.encoder_graph else get_package_name(model.id)
        raise ModelError(f"{cause}; run: mlvcd model compile {name} --size {size} --bands {bands}")
    for rejection in rejections:
        log.warning("%s; using another build", rejection)
    return NetworkSpec(
        size, [builds[stamp] for stamp in stamps], model.get_band_shapes(size, bands), model.rows
    )
