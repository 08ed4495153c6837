"""Times the mypyc-compiled rANS loops against a C baseline, on the symbols of real frames."""

import ctypes
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from librt.vecs import vec
from mypy_extensions import i32

from mlvcd.codec import rans
from mlvcd.errors import MlvcdError

ROUND_COUNT = 40


class RansSample(NamedTuple):
    """The entropy coder's input for one frame."""

    tables: rans.RansTables
    indices: vec[i32]  # the table of each value
    values: vec[i32]


def compile_baseline(directory: Path) -> ctypes.CDLL | None:
    """Return None if there is no working C compiler."""
    library, source = directory / "rans_baseline.so", Path(__file__).with_name("rans_baseline.c")
    command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-o", str(library), str(source)]
    try:
        subprocess.run(command, check=True, capture_output=True)
        return ctypes.CDLL(str(library))
    except OSError, subprocess.CalledProcessError:
        return None


def _get_pointer(array: object) -> ctypes.c_void_p:
    return ctypes.c_void_p(np.asarray(array).ctypes.data)


def _bind_c_calls(
    baseline: ctypes.CDLL, sample: RansSample, stream: bytes
) -> dict[str, Callable[[], object]]:
    """Bind the C functions to `sample`, and verify that they reproduce `stream` and the sample's values."""
    tables, count = sample.tables, len(sample.values)
    arrays = (tables.headers, tables.starts, tables.hints)
    common = (ctypes.c_void_p * len(arrays))(*map(_get_pointer, arrays)), _get_pointer(sample.indices)
    encoded, decoded = np.zeros(len(stream), np.uint8), np.zeros(count, np.int32)
    c_count = ctypes.c_int64(count)
    calls: dict[str, Callable[[], object]] = {
        "c_encode": lambda: baseline.encode(
            *common, _get_pointer(sample.values), c_count, ctypes.c_void_p(encoded.ctypes.data + len(encoded))
        ),
        "c_decode": lambda: baseline.decode(*common, _get_pointer(decoded), c_count, stream),
    }
    for call in calls.values():
        call()
    if encoded.tobytes() != stream or not np.array_equal(decoded, np.asarray(sample.values)):
        raise MlvcdError("the output of the rANS baseline in C differs from the codec's")
    return calls


def benchmark_rans(samples: Sequence[RansSample], baseline: ctypes.CDLL | None) -> dict[str, Any]:
    """Return nanoseconds per symbol, as the minimum over rounds that interleave the implementations."""
    sample_calls: list[dict[str, Callable[[], object]]] = []
    for sample in samples:
        encode = partial(rans.encode, sample.tables, sample.indices, sample.values, len(sample.values))
        stream = encode()
        decode = partial(rans.decode, sample.tables, sample.indices, stream)
        c_calls = _bind_c_calls(baseline, sample, stream) if baseline else {}
        sample_calls.append({"encode": encode, "decode": decode, **c_calls})
    best = dict.fromkeys(sample_calls[0], float("inf"))
    for _ in range(ROUND_COUNT):
        for name in best:
            start_time = time.perf_counter()
            for calls in sample_calls:
                calls[name]()
            best[name] = min(best[name], time.perf_counter() - start_time)
    symbol_count = sum(np.size(sample.values) for sample in samples)
    results: dict[str, Any] = {f"{name}_ns": seconds * 1e9 / symbol_count for name, seconds in best.items()}
    for name in ("encode", "decode"):
        results[f"{name}_ratio"] = best[name] / best[f"c_{name}"] if baseline else None
    return results
