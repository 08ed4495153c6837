"""Fits the probability tables, and the map from contexts to tables, to a model's symbol statistics."""

from collections.abc import Callable, Sequence
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlvcd.codec import group_sums as layout
from mlvcd.codec.blocks import ALIGNMENT, BlockSplitter, create_blocks
from mlvcd.codec.gop import Gop
from mlvcd.inference.backends import CPU, create_encoder, open_backend
from mlvcd.media.picture import Picture
from mlvcd.model.graph import Arrays
from mlvcd.model.package import CONTEXT_MAP_ARRAY, TABLE_ARRAYS, Model
from mlvcd.tools.training.dataset import Shot
from mlvcd.units.limits import MAX_Q

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]

KEYFRAME_WEIGHT = 0.35  # keyframes are overrepresented, because a shot is much shorter than a GOP
BIN_COUNT, ZERO_BIN = 256, 128  # values outside the bins are always escape-coded
ITERATIONS, RESEED_ITERATIONS, RESEED_RATIO = 12, 8, 0.12
TABLE_PRIOR_COUNT = 100  # the weight of an old table in symbols, which preserves it for unseen contexts
MIN_TAIL_MASS = 1e-4  # a tail with less probability is escape-coded
FREQUENCY_TOTAL = 1 << 16


class SymbolHistogram(NamedTuple):
    keys: Integers  # context * BIN_COUNT + bin, sorted
    weights: Floats


def _merge_histograms(parts: Sequence[SymbolHistogram]) -> SymbolHistogram:
    keys, inverse = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)
    weights = np.bincount(inverse, np.concatenate([part.weights for part in parts]))
    return SymbolHistogram(keys, weights.astype(np.float64))


def count_symbols(model: Model, shots: Sequence[Shot], on_progress: Callable[[], object]) -> SymbolHistogram:
    """Encode each shot at a random q, and count the coded values in each context."""
    rng, total = Random(model.id), SymbolHistogram(np.zeros(0, np.int64), np.zeros(0))
    get_backend = cache(lambda size: open_backend(model, "encoder", size, CPU))
    contexts = np.arange(layout.CONTEXT_COUNT, dtype=np.int32)
    for shot in shots:
        pictures = [Picture(y[0], *uv) for y, uv in zip(*shot, strict=True)]
        size, q, parts = pictures[0].size, round(0.85 * MAX_Q * rng.random() ** 1.3), []
        encoder, splitter, blocks = (
            create_encoder(get_backend(size), Gop()),
            BlockSplitter(size),
            create_blocks(size),
        )
        # With the identity as its context map, the payload lists contexts instead of table indices.
        payload = layout.GroupSumCoder(model.tables, contexts, *(side // ALIGNMENT for side in size[::-1]))
        for picture in pictures:
            splitter.split_picture(picture, blocks)
            frame = encoder.analyze_frame(blocks, q, payload.create_symbols())
            end = payload.collect_values(frame.symbols, frame.flags, frame.q)
            bins = (np.asarray(payload.values)[:end] + ZERO_BIN).clip(0, BIN_COUNT - 1)
            keys, counts = np.unique(
                np.asarray(payload.table_indices)[:end] * BIN_COUNT + bins, return_counts=True
            )
            weight = np.float64(KEYFRAME_WEIGHT if frame.is_keyframe else 1)
            parts.append(SymbolHistogram(keys.astype(np.int64), counts * weight))
        total = _merge_histograms([total, *parts])
        on_progress()
    return total


def _expand_tables(tables: Arrays) -> Floats:
    """Return one PMF per table. The escape's mass is spread over the missing bins, mostly the nearest."""
    lengths, offsets, frequencies = (tables[name] for name in TABLE_ARRAYS)
    pmfs = np.zeros((len(lengths), BIN_COUNT))
    for pmf, offset, table in zip(pmfs, offsets, np.split(frequencies, np.cumsum(lengths)[:-1]), strict=True):
        start, stop = ZERO_BIN - offset, ZERO_BIN - offset + len(table) - 1
        distances = np.maximum(start - np.arange(BIN_COUNT), np.arange(BIN_COUNT) - stop + 1)
        pmf[:] = (distances > 0) / distances.clip(1) ** 2
        pmf *= table[-1] / pmf.sum()
        pmf[start:stop] = table[:-1]
    return _normalize_rows(pmfs)


def _normalize_rows(counts: Floats) -> Floats:
    pmfs: Floats = counts / counts.sum(-1, keepdims=True)
    return pmfs


def _cluster_histograms(counts: Floats, pmfs: Floats) -> tuple[Integers, Floats]:
    """Run Lloyd's algorithm on code length. Early iterations reseed the least useful `pmfs` from outliers."""
    ideal, rows = (counts * np.log(_normalize_rows(counts))).sum(1), np.arange(len(counts))
    for iteration in range(ITERATIONS):
        log_likelihoods = counts @ np.log(pmfs).T
        labels = log_likelihoods.argmax(1)
        best, totals = log_likelihoods[rows, labels], 1e-3 * pmfs
        np.add.at(totals, labels, counts)
        pmfs = _normalize_rows(totals)
        if iteration < RESEED_ITERATIONS:
            log_likelihoods[rows, labels] = -np.inf
            removal_costs = np.bincount(labels, best - log_likelihoods.max(1), len(pmfs))
            candidates = removal_costs.argsort()[: int(RESEED_RATIO * len(pmfs))]
            outliers = (best - ideal).argsort()[: len(candidates)]
            is_better = removal_costs[candidates] < (ideal - best)[outliers]
            pmfs[candidates[is_better]] = _normalize_rows(counts[outliers[is_better]])
    return labels, pmfs


def _quantize_pmf(pmf: Floats) -> tuple[int, Integers]:
    """Return a table's offset and its frequencies, with the escape last."""
    inner = pmf[1:-1]
    support = np.flatnonzero((inner.cumsum() > MIN_TAIL_MASS) & (inner[::-1].cumsum()[::-1] > MIN_TAIL_MASS))
    start, stop = int(support[0]) + 1, int(support[-1]) + 2
    masses = np.append(pmf[start:stop], max(0, 1 - pmf[start:stop].sum()))
    frequencies = np.maximum(1, np.rint(masses * FREQUENCY_TOTAL)).astype(np.int64)
    frequencies[frequencies.argmax()] += FREQUENCY_TOTAL - frequencies.sum()
    return ZERO_BIN - start, frequencies


def _list_table_sets() -> list[tuple[Integers, float]]:
    """Return each set of interchangeable tables, with the weight in symbols of a context's old table."""
    values = 1 + layout.SUM_TABLES + np.arange(layout.VALUE_TABLES).reshape(-1, layout.REMAINING_BUCKETS).T
    sums = 1 + np.arange(layout.SUM_TABLES).reshape(layout.GROUP_COUNT, -1)
    return [*((indices, 100.0) for indices in sums), *((indices, 15.0) for indices in values)]


def fit_tables(model: Model, histogram: SymbolHistogram) -> Arrays:
    """The tables of `model` are the prior, so they persist where `histogram` has few samples."""
    prior, context_map = _expand_tables(model.table_arrays), model.context_map.copy()
    pmfs, contexts = prior.copy(), histogram.keys // BIN_COUNT
    for indices, prior_count in _list_table_sets():
        is_member = np.isin(model.context_map, indices)
        mask = is_member[contexts]
        seen, rows = np.unique(contexts[mask], return_inverse=True)
        counts = np.vstack([prior_count * prior[model.context_map[seen]], TABLE_PRIOR_COUNT * prior[indices]])
        counts[rows, histogram.keys[mask] % BIN_COUNT] += histogram.weights[mask]
        labels, pmfs[indices] = _cluster_histograms(counts, prior[indices])
        replacements = indices[labels[len(seen) :]]
        context_map[is_member] = replacements[np.searchsorted(indices, model.context_map[is_member])]
        context_map[seen] = indices[labels[: len(seen)]]
    offsets, frequencies = zip(*map(_quantize_pmf, pmfs), strict=True)
    arrays = [list(map(len, frequencies)), offsets, np.concatenate(frequencies)]
    fitted = {name: np.array(array, np.int32) for name, array in zip(TABLE_ARRAYS, arrays, strict=True)}
    return {**fitted, CONTEXT_MAP_ARRAY: context_map.astype(np.uint16)}
