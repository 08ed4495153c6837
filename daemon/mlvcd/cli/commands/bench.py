"""`mlvcd bench`"""

import os
import platform
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlvcd.cli.commands.bench_quality import run_quality_benchmark
from mlvcd.cli.output import create_progress_bar, format_table, print_result
from mlvcd.codec import is_compiled
from mlvcd.errors import UsageError
from mlvcd.inference.backends import CPU, Backend, open_backend
from mlvcd.inference.npu.runtimes import NPU_BACKENDS
from mlvcd.model.catalog import DEFAULT_MODEL, load_model
from mlvcd.model.package import ROLES
from mlvcd.tools.benchmark.daemon import benchmark_daemon
from mlvcd.tools.benchmark.frames import FrameBenchmark
from mlvcd.tools.benchmark.npu import benchmark_npu_runtimes
from mlvcd.tools.benchmark.rans import benchmark_rans, compile_baseline
from mlvcd.tools.benchmark.store import benchmark_store
from mlvcd.tools.evaluation.clips import VideoClip
from mlvcd.units.size import Size

DEFAULT_SIZES = [Size(640, 360), Size(1280, 720)]

# Label, JSON section, JSON key and format specification. A row without a section is a heading.
CODEC_ROWS = [
    ("Encoding, ms per frame", "", "", ""),
    ("  network", "encode", "network_ms", ".2f"),
    ("  pixels to blocks", "encode", "blocks_ms", ".2f"),
    ("  network input and output", "encode", "backend_ms", ".2f"),
    ("  contexts and rANS", "encode", "entropy_ms", ".2f"),
    ("  writing", "encode", "write_ms", ".2f"),
    ("  all host work", "encode", "host_ms", ".2f"),
    ("  host work / network", "encode", "host_share", ".1%"),
    ("  x264 veryfast, for reference", "encode", "x264_ms", ".2f"),
    ("  bit/s", "encode", "bitrate", ",.0f"),
    ("Decoding on the CPU, ms per frame", "", "", ""),
    ("  network", "decode", "network_ms", ".2f"),
    ("  all host work", "decode", "host_ms", ".2f"),
    ("  PSNR, dB", "decode", "psnr", ".2f"),
    ("Export to MP4", "", "", ""),
    ("  frames per second", "export", "fps", ".1f"),
    ("  relative to the network alone", "export", "share", ".0%"),
    ("rANS, ns per symbol", "", "", ""),
    ("  encode", "rans", "encode_ns", ".2f"),
    ("  encode in C", "rans", "c_encode_ns", ".2f"),
    ("  encode / C", "rans", "encode_ratio", ".2f"),
    ("  decode", "rans", "decode_ns", ".2f"),
    ("  decode in C", "rans", "c_decode_ns", ".2f"),
    ("  decode / C", "rans", "decode_ratio", ".2f"),
    ("Daemon at full load", "", "", ""),
    ("  frames encoded", "daemon", "frames", "d"),
    ("  frames per second", "daemon", "fps", ".1f"),
    ("  MB resident after warm-up", "daemon", "settled_mb", ".0f"),
    ("  MB resident at the end", "daemon", "final_mb", ".0f"),
    ("  MB resident at the peak", "daemon", "peak_mb", ".0f"),
]
NPU_ROWS = [
    ("NPU runtimes, minimum ms per frame", "", "", ""),
    *((f"  {role} on {name}", "npu", f"{role}_{name}_ms", ".2f") for role in ROLES for name in NPU_BACKENDS),
    ("  s for start-up validation", "npu", "check_seconds", ".2f"),
]
STORE_ROWS = [
    ("s to the first frame, on restart after SIGKILL", "restart_seconds", ".2f"),
    ("s for mlvcd list --json", "list_seconds", ".2f"),
    ("s for ls -l, for reference", "ls_seconds", ".2f"),
    ("s for mlvcd verify", "verify_seconds", ".2f"),
    ("s for mlvcd export of the last 4 s", "export_seconds", ".2f"),
    ("s for mlvcd lock", "lock_seconds", ".2f"),
    ("MB resident", "resident_mb", ".0f"),
    ("segments deleted per second", "deletions_a_second", ".0f"),
    ("frames dropped during deletion", "dropped_meanwhile", "d"),
]


def _benchmark_backend(arguments: Namespace, backend: Backend, directory: Path) -> dict[str, Any]:
    daemon_flags = {
        "source": arguments.source,
        "size": backend.size,
        "q": arguments.q,
        "backend": backend.name,
        "bands": backend.bands,
        "model": arguments.model or DEFAULT_MODEL,
    }
    clip, soak_frames = VideoClip(Path(arguments.source), backend.size), arguments.soak or arguments.frames
    with create_progress_bar(str(backend.size), 3 * arguments.frames + soak_frames) as bar:
        benchmark = FrameBenchmark(clip, backend, arguments.q, arguments.frames, bar.update)
        encoding, segment_path, samples = benchmark.time_encoding(directory / "store")
        results = {
            "encode": encoding | benchmark.time_x264(),
            "decode": (decoding := benchmark.time_decoding(segment_path)),
            "export": benchmark.time_export(directory, decoding["network_ms"]),
            "rans": benchmark_rans(samples, compile_baseline(directory)),
            "daemon": benchmark_daemon(daemon_flags, soak_frames, directory, bar.update),
        }
    return results if backend.name == CPU else {**results, "npu": benchmark_npu_runtimes(backend)}


def _run_store_benchmark(arguments: Namespace) -> None:
    segment_count = arguments.segments
    with (
        TemporaryDirectory(prefix="mlvcd-") as path,
        create_progress_bar("writing", segment_count, "segments") as bar,
    ):
        results = benchmark_store(Path(path), segment_count, bar.update)
    rows = [(label, format(results[key], spec)) for label, key, spec in STORE_ROWS if key in results]
    print_result(arguments.json, {"segments": segment_count, **results}, format_table(rows))


def _run_codec_benchmark(arguments: Namespace) -> None:
    results: dict[str, dict[str, Any]] = {}
    backends: dict[str, dict[str, Any]] = {}
    model = load_model(arguments.model or DEFAULT_MODEL)
    for size in arguments.size or DEFAULT_SIZES:
        backend = open_backend(model, "encoder", size, arguments.backend, arguments.bands)
        backends[str(size)] = {"backend": backend.name, "bands": backend.bands, "reason": backend.reason}
        with TemporaryDirectory(prefix="mlvcd-") as directory:
            results[str(size)] = _benchmark_backend(arguments, backend, Path(directory))
    fields = {
        "machine": platform.machine(),
        "cores": os.process_cpu_count(),
        "compiled": is_compiled(),
        "source": arguments.source,
        "q": arguments.q,
        "frames": arguments.frames,
        "backends": backends,
        "sizes": results,
    }
    rows = [("", "".join(f"{size:>12}" for size in results))]
    has_npu = any("npu" in result for result in results.values())
    for label, section, key, spec in CODEC_ROWS + NPU_ROWS * has_npu:
        values = [result.get(section, {}).get(key) for result in results.values()] if section else []
        missing = "no cc" if section == "rans" else "-"
        rows.append((label, "".join(f"{missing if x is None else format(x, spec):>12}" for x in values)))
    heading = "{source}, q {q}, {frames} frames; {cores} {machine} cores; compiled: {compiled}"
    lines = ["{} on {backend}, bands {bands}: {reason}".format(key, **info) for key, info in backends.items()]
    print_result(arguments.json, fields, "\n".join([heading.format_map(fields), *lines, format_table(rows)]))


def main(arguments: Namespace) -> None:
    if arguments.quality is not None:
        run_quality_benchmark(arguments)
    elif arguments.plot or arguments.gop is not None:
        raise UsageError("--plot and --gop require --quality")
    else:
        (_run_store_benchmark if arguments.segments else _run_codec_benchmark)(arguments)
