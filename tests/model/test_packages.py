"""Model ids, stored decoders, and compatibility with recordings of earlier releases."""

import json
import random
import shutil
import zipfile
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
import pytest

from mlvcd import ModelError, Picture, Reader, UsageError, Writer
from mlvcd.api import writer
from mlvcd.model.dash.build import build_dash_model, read_bundled_arrays
from mlvcd.model.package import get_package_name, pack_model, read_package
from mlvcd.store.log.keys import DeviceKey
from mlvcd.store.store import Store
from mlvcd.tools.evaluation.metrics import compute_psnr
from support.codec_helpers import assert_is_frame, number_pictures
from support.common import ROOT, SIZE, flip_bits, write_mlvc

FORMAT_1 = ROOT / "tests" / "data" / "store-format-1"


def perturb_model(model, layer, **manifest):
    weights = dict(read_bundled_arrays("weights"))
    weights[layer] = weights[layer] * np.float16(1.01)
    return build_dash_model(replace(model.manifest, **manifest), weights, model.table_arrays)


def test_model_id_depends_only_on_the_decoder(model):
    assert model.id == 0xC48A2E6D  # in users' recordings
    assert perturb_model(model, "worth.a.weight", name="other", keyframe_boost=3).id == model.id
    assert perturb_model(model, "q.motion_gain").id == model.id
    others = [
        perturb_model(model, layer)
        for layer in ("filter.a.bias", "unfold.weight", "polish.out.weight", "q.step")
    ]
    others += [
        perturb_model(model, "basis.weight", reset_period=8),
        perturb_model(model, "basis.weight", q_shift=(0,)),
    ]
    assert len({model.id, *(other.id for other in others)}) == 7


def test_recording_of_another_model_decodes_with_the_stored_decoder(model, tmp_path, pictures, monkeypatch):
    other, sources = perturb_model(model, "filter.a.bias"), number_pictures(pictures[:4])
    (tmp_path / "cam0").mkdir()
    monkeypatch.setattr(writer, "load_model", lambda name: other)
    segment = write_mlvc(tmp_path / "cam0" / "00000001.mlvc", sources)
    monkeypatch.undo()
    with pytest.raises(ModelError, match=get_package_name(other.id)):
        Reader(segment)
    package = tmp_path / get_package_name(other.id)
    package.write_bytes(pack_model(other, with_encoder=False))
    with Reader(segment) as reader:
        decoded = [frame.picture for frame in reader]
    for picture, expected in zip(decoded, sources, strict=True):
        assert compute_psnr(picture, expected) > 32
        assert_is_frame(picture, expected, sources)
    with pytest.raises(UsageError, match="can only decode"):
        Writer(tmp_path / "b.mlvc", SIZE, model=str(package))


@pytest.mark.parametrize("stored_decoder", [False, True])
def test_format_1_store_decodes(stored_decoder):
    package = str(FORMAT_1 / "model-e76b4bc5.zip") if stored_decoder else None
    with Reader(FORMAT_1 / "cam0" / "00000001.mlvc", model=package) as reader:
        frames, start = list(reader), reader.start
    with np.load(FORMAT_1.with_suffix(".npz")) as reference:
        assert [frame.kind for frame in frames] == reference["kinds"].tolist()
        assert start.isoformat() == reference["start"]
        for frame, *planes in zip(frames, reference["y"], reference["u"], reference["v"], strict=True):
            assert compute_psnr(frame.picture, Picture(*planes)) > 55


@pytest.mark.parametrize("name", [None, "dash"])
def test_standalone_file_of_a_legacy_model_decodes(tmp_path, name):
    with Reader(shutil.copy(FORMAT_1 / "cam0" / "00000001.mlvc", tmp_path), model=name) as reader:
        first = next(iter(reader)).picture
    with np.load(FORMAT_1.with_suffix(".npz")) as reference:
        assert compute_psnr(first, Picture(*(reference[plane][0] for plane in "yuv"))) > 55


def test_format_1_store_accepts_new_segments(tmp_path):
    store = Store(shutil.copytree(FORMAT_1, tmp_path / "store"), ["cam0"], DeviceKey())
    assert store.allocate_segment("cam0")[1].name == "00000002.mlvc"
    store.close()


def test_corrupt_package_is_rejected_or_reads_unchanged(model, tmp_path):
    original, generator, path = (
        (FORMAT_1 / "model-e76b4bc5.zip").read_bytes(),
        random.Random(0),
        tmp_path / "m.zip",
    )
    intact = read_package(FORMAT_1 / "model-e76b4bc5.zip")
    offsets = [generator.randrange(len(original)) for _ in range(10)]
    offsets += [len(original) - generator.randrange(1, 600) for _ in range(50)]
    accepted_count = 0
    for content in [
        b"",
        original[:5000],
        *(flip_bits(original, offset, generator.randrange(1, 256)) for offset in offsets),
    ]:
        path.write_bytes(content)
        try:
            package = read_package(path)
        except ModelError:
            continue
        assert package.decoder_graph == intact.decoder_graph
        assert package.rows.keys() == intact.rows.keys()
        accepted_count += 1
    assert 0 < accepted_count < len(offsets)


def test_package_with_external_data_is_rejected(model, tmp_path):
    graph = onnx.load_model_from_string(model.decoder_graph)
    graph.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    (tmp_path / "m.zip").write_bytes(pack_model(replace(model, decoder_graph=graph.SerializeToString())))
    with pytest.raises(ModelError, match="refers to other files"):
        read_package(tmp_path / "m.zip")


def test_newer_package_format_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as package:
        package.writestr("manifest.json", json.dumps({"format": 2}))
    with pytest.raises(ModelError, match="format 2 is unknown"):
        read_package(tmp_path / "m.zip")


def write_package_with_manifest(path, members):
    """The frozen package with an empty graph, and with `members` replaced in its manifest."""
    with zipfile.ZipFile(FORMAT_1 / "model-e76b4bc5.zip") as source, zipfile.ZipFile(path, "w") as package:
        package.writestr("manifest.json", json.dumps(json.loads(source.read("manifest.json")) | members))
        package.writestr("decoder.onnx", b"")
        for name in source.namelist():
            if name.startswith("tables/"):
                package.writestr(name, source.read(name))
    return path


def test_infinite_manifest_value_is_rejected(tmp_path):
    with pytest.raises(ModelError, match="reset_period must be an integer, not inf"):
        read_package(write_package_with_manifest(tmp_path / "m.zip", {"reset_period": float("inf")}))


def test_fuzzed_manifest_is_rejected_or_within_range(model, tmp_path):
    generator, accepted_count = random.Random(0), 0
    values = [None, -1, 10**400, 1e999, float("nan"), 0.5, "x", "-1", [], [1e999], [[10**400] * 3] * 3, {}]
    for _ in range(150):
        members = {generator.choice(["format", "id", *vars(model.manifest)]): generator.choice(values)}
        with suppress(ModelError):
            package = read_package(write_package_with_manifest(tmp_path / "m.zip", members))
            assert package.id == 0xE76B4BC5
            assert package.manifest.reset_period >= 0
            accepted_count += 1
    assert accepted_count > 0
