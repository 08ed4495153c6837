"""Reads probability tables from rkvc's binary files and from the JSON files of Microsoft's export."""

import json
import struct
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mlvcd.codec.hyperprior import SCALE_COUNT
from mlvcd.codec.rans import RansTables
from mlvcd.errors import FormatError, ModelError, describe_error
from mlvcd.model.graph import Arrays
from mlvcd.model.package import TABLE_ARRAYS

type TableType = Literal["gaussian", "z"]

RKVC_MAGIC = b"PMF1"
RKVC_HEADER = struct.Struct("<4s3I")
RKVC_TRAILERS: dict[int, tuple[TableType, struct.Struct]] = {
    1: ("gaussian", struct.Struct("<ddII")),
    2: ("z", struct.Struct("<II")),
}
MAX_FILE_BYTES = 16_000_000
_PARSE_ERRORS = struct.error, FormatError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError


def _parse_rkvc(data: bytes) -> tuple[TableType, list[Any], int]:
    _, *sizes = RKVC_HEADER.unpack_from(data)
    *arrays, (tag,) = np.split(np.frombuffer(data, "<i4", sum(sizes) + 1, RKVC_HEADER.size), np.cumsum(sizes))
    table_type, trailer = RKVC_TRAILERS[tag]
    fields = trailer.unpack(data[RKVC_HEADER.size + 4 * (sum(sizes) + 1) :])
    return table_type, arrays, fields[2] if table_type == "gaussian" else fields[0] * fields[1]


def _parse_json(data: bytes) -> tuple[TableType, list[Any], int]:
    fields = json.loads(data)
    arrays = [np.array(fields[name], np.int32).ravel() for name in TABLE_ARRAYS]
    if "scale_levels" in fields:
        return "gaussian", arrays, fields["scale_levels"]
    return "z", arrays, int(fields["qp_num"]) * int(fields["channels"])


def read_tables(path: Path) -> tuple[TableType, Arrays]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES)
    try:
        table_type, arrays, table_count = (_parse_rkvc if data.startswith(RKVC_MAGIC) else _parse_json)(data)
        if RansTables(*arrays).count != table_count or (
            table_type == "gaussian" and table_count != SCALE_COUNT
        ):
            raise FormatError(f"the declared table count {table_count} is invalid")
    except _PARSE_ERRORS as error:
        raise ModelError(
            f"{path.name}: invalid probability table file: {describe_error(error)[:200]}"
        ) from None
    return table_type, dict(zip(TABLE_ARRAYS, arrays, strict=True))
