"""MLVC's probability tables. Rounding differs between machines, so a package keeps them as integers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlvcd.codec.hyperprior import SCALE_COUNT
from mlvcd.model.graph import Arrays
from mlvcd.model.package import TABLE_ARRAYS

TOTAL = 1 << 16
RADII = np.arange(2, 9)  # candidates for the largest magnitude that a table codes without an escape
MIN_SIGMA, MAX_SIGMA = 0.11, 16.0
TAIL_MASS = 0.0001
# Abramowitz and Stegun, 7.1.26, highest power first. This approximation reproduces Microsoft's tables.
ERF_TERMS, ERF_SLOPE = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592), 0.3275911

Floats = NDArray[Any]  # float32, as in Microsoft's code


def quantize_pmf(masses: ArrayLike) -> NDArray[np.int64]:
    """Quantize `masses` to frequencies of at least 1 that sum to 65536."""
    p = np.asarray(masses, np.float64)
    cumulative = np.rint(TOTAL * (np.cumsum(p) / np.cumsum(p)[-1]))
    counts: NDArray[np.int64] = np.diff(cumulative, prepend=0).astype(np.int64)
    deficit = int((counts == 0).sum())
    counts[counts == 0] = 1
    while deficit:
        donors = np.flatnonzero(counts > 1)
        if deficit < len(donors):
            order = np.lexsort((-np.abs(donors - len(p) / 2 + 0.75), p[donors], counts[donors]))
            counts[donors[order[:deficit]]] -= 1
            break
        decrement = min(deficit // len(donors), int(counts[donors].min()) - 1)
        counts[donors] -= decrement
        deficit -= decrement * len(donors)
    return counts


def _pack_tables(offsets: Iterable[int], masses: Iterable[ArrayLike]) -> Arrays:
    tables = [quantize_pmf(item) for item in masses]
    arrays = [len(table) for table in tables], list(offsets), np.concatenate(tables)
    return {name: np.asarray(array, np.int32) for name, array in zip(TABLE_ARRAYS, arrays, strict=True)}


def _exp(x: Floats) -> Floats:
    """Computed in float64, so that the result does not depend on NumPy's float32 SIMD code."""
    return np.exp(x.astype(np.float64)).astype(np.float32)


def _normal_cdf(values: ArrayLike, sigma: np.float32) -> Floats:
    x = np.asarray(values, np.float32) * (1 / sigma) / np.float32(np.sqrt(2))
    t, series = 1 / (1 + np.float32(ERF_SLOPE) * np.abs(x)), np.zeros_like(x)
    for term in ERF_TERMS:
        series = series * t + np.float32(term)
    result: Floats = np.float32(0.5) * (1 + np.sign(x) * (1 - _exp(-x * x) * t * series))
    return result


def _select_radius(is_sufficient: NDArray[np.bool_]) -> Any:
    """Return the first of RADII that is true along the last axis, or else the largest."""
    return np.where(is_sufficient.any(-1), RADII[is_sufficient.argmax(-1)], RADII[-1])


def build_gaussian_tables() -> Arrays:
    sigmas = np.linspace(MIN_SIGMA, MAX_SIGMA, SCALE_COUNT).astype(np.float32)
    radii = [int(_select_radius(_normal_cdf(RADII, sigma) > 1 - TAIL_MASS)) for sigma in sigmas]
    cdfs = (_normal_cdf(np.arange(-r - 0.5, r + 1), sigma) for r, sigma in zip(radii, sigmas, strict=True))
    return _pack_tables(radii, (np.append(np.diff(cdf), 2 * cdf[0]) for cdf in cdfs))


def _learned_cdf(parameters: Arrays, values: ArrayLike) -> Floats:
    """Return each z table's learned cumulative distribution function at `values`."""
    x = np.asarray(values, np.float32)[None]
    for layer in ("f1", "f2", "f3", "f4"):
        slope, bias = (parameters[f"{layer}.{part}"].astype(np.float32).reshape(-1, 1) for part in "hb")
        x = x * np.logaddexp(np.float32(0), slope) + bias
        if layer != "f4":
            x = x + np.tanh(x) * np.tanh(parameters[f"{layer}.a"].astype(np.float32).reshape(-1, 1))
    result: Floats = 1 / (1 + _exp(np.minimum(-x, 80)))
    return result


def build_z_tables(parameters: Arrays) -> Arrays:
    """Build one table for each q and channel from the tensors of `bit_estimator_z`."""
    at_radii, limit = _learned_cdf(parameters, RADII), RADII[-1]
    lows, highs = (
        _select_radius(_learned_cdf(parameters, -RADII) < TAIL_MASS),
        _select_radius(at_radii > 1 - TAIL_MASS),
    )
    at_edges = _learned_cdf(parameters, np.arange(-limit - 0.5, limit + 1))
    masses = []
    for edge_cdf, radius_cdf, low, high in zip(at_edges, at_radii, lows, highs, strict=True):
        cdf = edge_cdf[limit - low : limit + high + 2]
        # As in Microsoft's code, the upper tail begins at `high`, not at `high` + 0.5.
        masses.append(np.append(np.diff(cdf).clip(0), cdf[0] + (1 - radius_cdf[high - RADII[0]])))
    return _pack_tables(lows, masses)


def join_tables(sets: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([item[name] for item in sets]).astype(np.int32) for name in TABLE_ARRAYS}


def split_tables(tables: Arrays) -> tuple[Arrays, Arrays]:
    """Split a model's tables into its Gaussian tables and its z tables."""
    ends = SCALE_COUNT, SCALE_COUNT, tables["pmf_lengths"][:SCALE_COUNT].sum()
    parts = {name: np.split(tables[name], [end]) for name, end in zip(TABLE_ARRAYS, ends, strict=True)}
    return {name: pair[0] for name, pair in parts.items()}, {name: pair[1] for name, pair in parts.items()}
