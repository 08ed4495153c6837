"""Build lookup, and the rejection of stale or mismatched builds."""

import random
from dataclasses import replace

import pytest

from mlvcd.errors import ModelError
from mlvcd.inference.npu.build_lookup import find_network_spec, get_stamps
from mlvcd.inference.npu.builds import parse_build
from mlvcd.inference.npu.runtimes import get_default_bands
from mlvcd.model.dash.build import build_dash_model, read_bundled_arrays
from mlvcd.model.package import ROLES
from mlvcd.units.size import Size
from support.common import COMMON_SIZES, SIZE
from support.fake_npu import create_fake_build


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLVCD_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("size", COMMON_SIZES, ids=str)
@pytest.mark.parametrize("role", ROLES)
def test_the_common_sizes_are_bundled(cache, model, role, size):
    """If this fails after a change to the model, run scripts/bundle-builds."""
    spec = find_network_spec(model, role, size, get_default_bands(size))
    for bundled in spec.builds:
        expected = parse_build("mock", create_fake_build(bundled.stamp))
        assert (bundled.inputs, bundled.outputs) == (expected.inputs, expected.outputs)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"size": "64x64"}, "is the encoder for 64x64, not the encoder for 128x80"),
        ({"role": "decoder"}, "is the decoder for 128x80, not the encoder"),
        ({"model_id": "0badf00d"}, "is stale: built for model 0badf00d, not [0-9a-f]{8}"),
        ({"graph_digest": "0" * 16}, "is stale"),
        ({"revision": 0}, "is stale"),
    ],
)
def test_a_stale_or_mismatched_build_is_rejected_with_its_path(cache, model, change, cause):
    (stamp,) = get_stamps(model, "encoder", SIZE, 1)
    (cache / stamp.file_name).write_bytes(create_fake_build(stamp._replace(**change)))
    with pytest.raises(ModelError, match=f"{cache / stamp.file_name} {cause}.*compile dash --size 128x72"):
        find_network_spec(model, "encoder", SIZE, 1)


def test_a_new_encoder_for_the_same_decoder_needs_new_builds(cache, model):
    weights = dict(read_bundled_arrays("weights"))
    weights["worth.a.bias"] = weights["worth.a.bias"] * 2
    retuned = build_dash_model(model.manifest, weights, model.table_arrays)
    assert retuned.id == model.id
    assert find_network_spec(retuned, "decoder", Size(640, 360), 1).builds
    with pytest.raises(ModelError, match=rf"the bundled {model.id:08x}-encoder-640x368\.rknn is stale"):
        find_network_spec(retuned, "encoder", Size(640, 360), 1)


def test_a_stale_file_does_not_hide_a_bundled_build(cache, model, caplog):
    (stamp,) = get_stamps(model, "encoder", Size(640, 360), 1)
    (cache / stamp.file_name).write_bytes(create_fake_build(stamp._replace(revision=0)))
    assert find_network_spec(model, "encoder", Size(640, 360), 1).builds[0].name.startswith("the bundled")
    assert f"{cache / stamp.file_name} is stale" in caplog.text


def test_a_package_that_only_decodes_is_named_by_its_file(cache, model):
    with pytest.raises(ModelError, match=rf"compile model-{model.id:08x}\.zip --size"):
        find_network_spec(replace(model, encoder_graph=None), "decoder", SIZE, 1)


def test_a_truncated_build_is_rejected_and_a_corrupt_one_never_crashes_the_parser(model):
    content, rng = create_fake_build(get_stamps(model, "encoder", SIZE, 1)[0]), random.Random(3)
    for length in range(len(content)):
        with pytest.raises(ModelError, match="truncated"):
            parse_build("a.rknn", content[:length])
    with pytest.raises(ModelError, match="not built by mlvcd"):
        parse_build("a.rknn", content.replace(b"mlvcd", b"other"))
    rejected_count = 0
    for _ in range(3000):
        corrupt = bytearray(content)
        corrupt[rng.randrange(len(content))] = rng.choice(b'0123456789[]{},:"e-.\0\xff')
        try:
            parse_build("a.rknn", bytes(corrupt))
        except ModelError:
            rejected_count += 1
    assert rejected_count > 1000
