"""Parses the cost of each layer from the compiler's log."""

import re
from dataclasses import dataclass
from math import prod

from mlvcd.errors import ModelError

BYTES_PER_CYCLE = 12.06  # read bandwidth that the compiler assumes for memory-bound convolutions
IO_OPERATORS = ("InputOperator", "OutputOperator")

_TITLE = "Network Layer Information Table"
_ROW = re.compile(r"\] \d+ ")
_FIELDS = re.compile(
    r"\] \d+ +(?P<op>\w+) +\w+ +(?P<target>\w+) +\S+ +(?P<shape>\S+)"
    r" +\d+/\d+/(?P<cycles>\d+) +(?P<kb>\d+)\b *(?P<name>\S*)"
)


@dataclass(frozen=True)
class LayerCost:
    """The field names are JSON keys of `mlvcd model compile`."""

    name: str
    op: str
    target: str  # "NPU", or the processor that the layer falls back to
    shape: str  # of the output
    kb_read: int
    cycles: int  # from `_estimate_cycles`


def parse_profile(log: str) -> list[LayerCost]:
    """The layers in execution order."""
    table = log.partition(_TITLE)[2].partition(" Information Table")[0]
    layers = []
    for line in filter(_ROW.search, table.splitlines()):
        row = _FIELDS.search(line)
        if row is None:
            raise ModelError(f"cannot parse this row of the compiler's table: {' '.join(line.split())}")
        if row["op"] not in IO_OPERATORS:
            name = row["name"].rpartition(":")[2]
            cycles = _estimate_cycles(row)
            layers.append(LayerCost(name, row["op"], row["target"], row["shape"], int(row["kb"]), cycles))
    if not layers:
        raise ModelError("the compiler printed no table of layers")
    return layers


def _estimate_cycles(row: re.Match[str]) -> int:
    """The table gives cycles only for convolutions. Other NPU layers are estimated by memory traffic."""
    if int(row["cycles"]) or row["target"] != "NPU":
        return int(row["cycles"])
    written_bytes = 2 * prod(map(int, re.findall(r"\d+", row["shape"]))) if row["op"] == "Resize" else 0
    return round((1024 * int(row["kb"]) + written_bytes) / BYTES_PER_CYCLE)
