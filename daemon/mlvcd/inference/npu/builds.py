"""Parses and finds builds. A build is an .rknn file: one graph of a model, compiled for one band size."""

import json
import os
import re
import struct
import tarfile
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from mlvcd.errors import ModelError, describe_error
from mlvcd.inference.banded_network import TensorShapes
from mlvcd.inference.npu.interface import REVISION

CACHE_VARIABLE = "MLVCD_CACHE"
SHARED_CACHE = Path("/var/cache/mlvcd")
BUNDLE_NAME = "builds.tar.xz"
MAX_BUILD_BYTES = 256_000_000

_HEADER = struct.Struct("<4s12xQ40x")  # magic, program length; then a length and the JSON metadata
_STAMP = re.compile(rb"mlvcd:(\d{1,9}):([0-9a-f]{8}):(encoder|decoder):(\d{1,9}x\d{1,9}):([0-9a-f]{16})")


class BuildStamp(NamedTuple):
    """Identifies a build. The compiler embeds its string form in the file."""

    model_id: str
    role: str
    size: str
    graph_digest: str  # needed because the model id does not cover the encoder
    revision: int = REVISION

    def __str__(self) -> str:
        return f"mlvcd:{self.revision}:{self.model_id}:{self.role}:{self.size}:{self.graph_digest}"

    @property
    def file_name(self) -> str:
        return f"{self.model_id}-{self.role}-{self.size}.rknn"


@dataclass(frozen=True, repr=False)
class Build:
    name: str
    content: bytes
    stamp: BuildStamp
    inputs: TensorShapes  # in the runtime's order
    outputs: TensorShapes


def parse_build(name: str, content: bytes) -> Build:
    try:
        magic, length = _HEADER.unpack_from(content)
        if magic != b"RKNN":
            raise ValueError
        metadata = json.loads(content[_HEADER.size + length + 8 :])
        tensors = [
            (str(tensor["url"]), tuple(map(int, tensor["size"][1:]))) for tensor in metadata["norm_tensor"]
        ]
        shapes = [(tensor, (channels, rows, columns)) for tensor, (channels, rows, columns) in tensors]
        inputs, outputs = dict(shapes[: metadata["input_num"]]), dict(shapes[metadata["input_num"] :])
    except struct.error, ValueError, KeyError, TypeError, RecursionError:
        raise ModelError(f"{name} is truncated, or is not an .rknn file") from None
    match = _STAMP.search(content)
    if match is None:
        raise ModelError(f"{name} was not built by mlvcd")
    revision, model_id, role, size, digest = (field.decode() for field in match.groups())
    return Build(name, content, BuildStamp(model_id, role, size, digest, int(revision)), inputs, outputs)


def _verify_build(name: str, content: bytes, expected: BuildStamp) -> Build:
    build = parse_build(name, content)
    actual = build.stamp
    if (actual.role, actual.size) != (expected.role, expected.size):
        raise ModelError(
            f"{name} is the {actual.role} for {actual.size}, not the {expected.role} for {expected.size}"
        )
    if actual.model_id != expected.model_id:
        raise ModelError(f"{name} is stale: built for model {actual.model_id}, not {expected.model_id}")
    if actual != expected:
        raise ModelError(f"{name} is stale: built for another version of mlvcd or of the model")
    return build


def get_cache_directories() -> list[Path]:
    """The cache search path. This user writes to the first directory."""
    if override := os.environ.get(CACHE_VARIABLE):
        return [Path(override)]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mlvcd"  # noqa: PTH111
    return [SHARED_CACHE] if os.name == "posix" and os.geteuid() == 0 else [user_cache, SHARED_CACHE]


def _find_cached_build(expected: BuildStamp, rejections: list[str]) -> Build | None:
    for path in (directory / expected.file_name for directory in get_cache_directories()):
        if path.is_file():
            try:
                with path.open("rb") as file:
                    return _verify_build(str(path), file.read(MAX_BUILD_BYTES), expected)
            except (ModelError, OSError) as error:
                rejections.append(describe_error(error))
    return None


def find_builds(stamps: set[BuildStamp], rejections: list[str]) -> dict[BuildStamp, Build]:
    """Search the caches, then the bundle. The cause of each rejected file is appended to `rejections`."""
    builds = {stamp: build for stamp in stamps if (build := _find_cached_build(stamp, rejections))}
    missing = {stamp.file_name: stamp for stamp in stamps - builds.keys()}
    with (
        (files("mlvcd.model.dash") / BUNDLE_NAME).open("rb") as file,
        tarfile.open(fileobj=file, mode="r|xz") as bundle,
    ):
        while missing and (member := bundle.next()):
            if (stamp := missing.pop(member.name, None)) and (content := bundle.extractfile(member)):
                try:
                    builds[stamp] = _verify_build(f"the bundled {member.name}", content.read(), stamp)
                except ModelError as error:
                    rejections.append(str(error))
    return builds
