"""The vendor's compiler and simulator. The first run installs them, in the cache."""

import json
import os
import subprocess

import numpy as np
import pytest

from mlvcd import Writer
from mlvcd.codec.gop import RECOVERY
from mlvcd.errors import ModelError
from mlvcd.inference.npu.build_lookup import find_network_spec, get_stamps
from mlvcd.model.package import pack_model
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.tools.npu_compiler.compiler import compile_graph
from mlvcd.tools.npu_compiler.layers import Layer, LayerGraph, conv, pointwise, write_onnx
from mlvcd.units.size import Size
from support.common import (
    MLVCD_COMMAND,
    SIZE,
    is_same_picture,
    mark_long,
    read_records,
    read_video,
    render_demo_pictures,
    write_mlvc,
)
from support.fake_npu import decode_pictures
from support.npu_fixtures import CACHE

pytestmark = pytest.mark.toolkit


def run_compile(*arguments):
    command = [*MLVCD_COMMAND, "model", "compile", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"MLVCD_CACHE": CACHE}))


@pytest.mark.parametrize(
    ("size", "bands", "limit"),
    [(Size(640, 360), 1, 7.56e6), (Size(1280, 720), 3, 9.85e6), mark_long(Size(1920, 1080), 3, 22.63e6)],
    ids=str,
)
def test_the_common_sizes_meet_their_cycle_limits_and_match_the_bundle(
    toolkit, model, tmp_path, monkeypatch, size, bands, limit
):
    report = run_compile("dash", "--size", size, "--output", tmp_path / "new")
    assert report["cpu_ops"] == []
    assert report["bands"] == bands
    assert sum(layer["cycles"] for layer in report["layers"]) == report["cycles_per_core"] <= limit
    assert all(build["layers"][-1]["name"].startswith("token") for build in report["builds"])
    for role in ("encoder", "decoder"):
        sizes = []
        for directory in ("new", "none"):
            monkeypatch.setenv("MLVCD_CACHE", str(tmp_path / directory))
            builds = find_network_spec(model, role, size, bands).builds
            assert builds[0].name.startswith("the bundled") == (directory == "none")
            # Builds hold uninitialised bytes, so no two are the same.
            sizes.append([len(build.content) for build in builds])
        assert sizes[0] == sizes[1], "run scripts/bundle-builds"


@pytest.mark.parametrize("size", ["138x76", *map(mark_long, ["64x64", "720x1280", "3840x2160"])])
def test_the_smallest_the_largest_and_odd_sizes_compile(toolkit, tmp_path, size):
    assert run_compile("dash", "--size", size, "--output", tmp_path)["cpu_ops"] == []


def test_a_stored_decoder_compiles(toolkit, model, tmp_path):
    (tmp_path / "model.zip").write_bytes(pack_model(model, with_encoder=False))
    report = run_compile(tmp_path / "model.zip", "--size", SIZE, "--output", tmp_path)
    assert [build["role"] for build in report["builds"]] == ["decoder"]


X = Layer("Input", [], (16, 128, 128), "x")


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (pointwise("Round", X), "would run these operators on the CPU: Round"),
        (
            conv(X, np.ones((16, 16, 1, 50)), strides=[1, 50], pads=[0, 25, 0, 25]),
            "miscompute on a board: REGTASK",
        ),
        (pointwise("Nonsense", X), "cannot compile the encoder for 128x80"),
    ],
)
def test_a_build_that_is_slow_or_wrong_on_a_board_fails(toolkit, model, output, cause):
    with pytest.raises(ModelError, match=cause):
        compile_graph(
            toolkit, write_onnx(LayerGraph({"y": output})), get_stamps(model, "encoder", SIZE, 1)[0]
        )


@pytest.mark.parametrize(
    ("clip", "q", "bands"),
    [("demo", 30, 1), mark_long("drive_cosmos_car.mp4", 45, 2), mark_long("fixed_vtest.avi", 15, 1)],
)
def test_300_simulated_frames_decode_on_the_cpu_within_a_tenth_of_a_decibel(
    request, simulated_npu, tmp_path, clip, q, bands
):
    size = Size(*map(int, os.environ.get("MLVCD_TEST_DRIFT_SIZE", "320x192").split("x")))
    if clip == "demo":
        pictures = render_demo_pictures(size, 300)
    else:
        pictures = read_video(request.getfixturevalue("data") / "footage/test" / clip, **size._asdict())
        pictures = (3 * (pictures + pictures[-2:0:-1]))[:300]  # forwards and backwards
    simulated_npu.install_builds(size, bands)
    paths = {backend: tmp_path / f"{backend}.mlvc" for backend in ("npu", "cpu")}
    for backend, path in paths.items():
        with Writer(
            path, size, q=q, gop=0, ltr_start=5, ltr_period=32, backend=backend, bands=bands
        ) as writer:
            for index, picture in enumerate(pictures):
                writer.write(picture, keyframe=index in (37, 38, 90))
    assert [record.number for record in read_records(paths["npu"]) if record.is_keyframe] == [0, 37, 38, 90]
    assert sum(bool(record.flags & RECOVERY) for record in read_records(paths["npu"])) == 8
    npu_psnr, cross_psnr, cpu_psnr = (
        np.array(list(map(compute_psnr, decode_pictures(paths[encoder], decoder), pictures, strict=True)))
        for encoder, decoder in (("npu", "npu"), ("npu", "cpu"), ("cpu", "cpu"))
    )
    size_change = paths["npu"].stat().st_size / paths["cpu"].stat().st_size - 1
    print(f"{clip}: {npu_psnr.mean():.2f} dB, {np.abs(npu_psnr - cross_psnr).max():.4f} dB maximum drift")
    print(f"{clip}: against CPU: {size_change:+.2%} bits and {cross_psnr.mean() - cpu_psnr.mean():+.3f} dB")
    assert len(npu_psnr) == 300
    assert np.abs(npu_psnr - cross_psnr).max() < 0.1
    assert abs(size_change) < 0.02
    assert abs(cross_psnr.mean() - cpu_psnr.mean()) < 0.1


def test_the_reference_converges_on_a_static_scene_in_the_simulator(simulated_npu, tmp_path, pictures):
    features = []
    simulated_npu.after_job = lambda job: features.append(job.outputs["feature"])
    path = write_mlvc(tmp_path / "a.mlvc", pictures[:5] + [pictures[5]] * 90, gop=0, backend="npu")
    assert all(np.array_equal(feature, features[-1]) for feature in features[-16:])
    frames = decode_pictures(path, "npu")
    assert all(is_same_picture(frame, frames[-1]) for frame in frames[-16:])
