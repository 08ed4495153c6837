"""Both NPU back ends, against the fake librknnrt."""

import gc
import re
import threading

import numpy as np
import pytest

from mlvcd import Writer
from mlvcd.codec.blocks import create_blocks
from mlvcd.codec.gop import Gop
from mlvcd.codec.references import ZERO_SLOT
from mlvcd.errors import BackendError
from mlvcd.inference.backends import create_encoder, open_backend
from mlvcd.inference.npu import probe
from mlvcd.inference.npu.build_lookup import find_network_spec
from mlvcd.inference.npu.interface import TOKENS
from mlvcd.inference.npu.librknnrt import RknnContext
from mlvcd.inference.npu.resident import ResidentSession
from mlvcd.inference.npu.runtimes import NPU_BACKENDS, get_default_bands
from mlvcd.tools.evaluation.metrics import compute_psnr
from mlvcd.units.size import Size
from support.common import SIZE, is_same_picture, read_records, render_demo_pictures, wait_until, write_mlvc
from support.fake_npu import (
    crash_process,
    create_symbol_fault,
    decode_pictures,
    fail_job,
    fail_job_partway,
    get_plane_size,
)

both_backends = pytest.mark.parametrize("backend_name", NPU_BACKENDS)
GOP_OPTIONS = {"gop": 25, "ltr_start": 2, "ltr_period": 6}


def measure_psnr(path, pictures, backend="cpu"):
    return np.array(
        [compute_psnr(*pair) for pair in zip(decode_pictures(path, backend), pictures, strict=True)]
    )


# 144x80 has planes that the NPU pads, and bands of two heights.
@pytest.mark.parametrize(("size", "bands"), [(SIZE, 1), (Size(138, 76), 3)])
def test_both_back_ends_match_the_cpu_in_size_and_quality(fake_npu, tmp_path, size, bands):
    fake_npu.install_builds(size, bands)
    pictures = render_demo_pictures(size, 30)
    cpu, resident, lite = (
        write_mlvc(tmp_path / f"{backend}.mlvc", pictures, backend=backend, bands=bands, **GOP_OPTIONS)
        for backend in ("cpu", *NPU_BACKENDS)
    )
    assert [record.payload for record in read_records(resident)] == [
        record.payload for record in read_records(lite)
    ]
    assert resident.stat().st_size == pytest.approx(cpu.stat().st_size, rel=0.02)
    assert measure_psnr(resident, pictures).mean() == pytest.approx(
        measure_psnr(cpu, pictures).mean(), abs=0.1
    )
    for name in NPU_BACKENDS:
        assert np.abs(measure_psnr(resident, pictures, name) - measure_psnr(resident, pictures)).max() < 0.05


def test_the_reference_converges_on_a_static_scene(fake_npu, tmp_path, pictures):
    features = []
    fake_npu.after_job = lambda job: features.append(job.outputs["feature"])
    path = write_mlvc(tmp_path / "a.mlvc", pictures[:5] + [pictures[5]] * 90, gop=0, backend="npu")
    assert all(np.array_equal(feature, features[-1]) for feature in features[-16:])
    frames = decode_pictures(path)
    assert all(is_same_picture(frame, frames[-1]) for frame in frames[-16:])


def test_the_references_rotate_through_three_slots_and_are_never_copied(fake_npu, tmp_path, pictures):
    with Writer(tmp_path / "a.mlvc", SIZE, backend="npu-resident", **GOP_OPTIONS) as writer:
        fake_npu.jobs.clear()
        for picture in pictures:
            writer.write(picture)
    blank, previous, long_term = fake_npu.jobs[0].memory["ref_feature"], None, None
    for job, record in zip(fake_npu.jobs, read_records(tmp_path / "a.mlvc"), strict=True):
        assert job.memory["ref_feature"] == {0: previous, 1: blank, 2: previous, 6: long_term}[record.flags]
        previous = job.memory["feature"]
        long_term = previous if record.flags & 2 else long_term
    assert len({job.memory["feature"] for job in fake_npu.jobs} - {blank}) == 3
    assert len({job.allocations for job in fake_npu.jobs}) == 1


@both_backends
def test_three_bands_run_concurrently_on_three_cores(fake_npu, model, backend_name):
    fake_npu.install_builds(SIZE, 3)
    barrier = threading.Barrier(3)
    fake_npu.before_job = lambda job: barrier.wait(60)
    assert open_backend(model, "encoder", SIZE, backend_name, 3).name == backend_name
    assert {job.core_mask for job in fake_npu.jobs} == {1, 2, 4}


def test_the_default_band_count_follows_the_pixel_count():
    sizes = [(64, 64), (640, 360), (640, 480), (960, 540), (1280, 720), (720, 1280), (3840, 2160)]
    assert [get_default_bands(Size(*size)) for size in sizes] == [1, 1, 1, 2, 3, 3, 3]


FAULTS = [
    (fail_job, "timed out|did not finish"),
    (fail_job_partway, "timed out|did not finish"),
    (lambda job: job.outputs.clear(), "did not finish"),
    (create_symbol_fault(np.nan), "NaN"),
    (create_symbol_fault(-np.nan), "NaN"),
    (create_symbol_fault(np.inf), "not integers"),
    (create_symbol_fault(1023.5), "not integers"),
    (create_symbol_fault(0.25), "not integers"),
    (create_symbol_fault(-1536), "not integers"),
    (create_symbol_fault(2050), "not integers"),
]


@both_backends
def test_each_failed_job_costs_one_keyframe(fake_npu, caplog, tmp_path, pictures, backend_name):
    fake_npu.install_builds(SIZE, 3)
    with Writer(tmp_path / "a.mlvc", SIZE, backend=backend_name, bands=3, gop=0) as writer:
        for index, picture in enumerate(pictures):
            if index % 3 == 2:
                fault, cause = FAULTS[index // 3]
                fake_npu.inject_fault_once(fault)
            writer.write(picture)
            assert index < 2 or re.search(cause, caplog.messages[-1])
        fake_npu.after_job = fail_job
        with pytest.raises(BackendError):
            writer.write(picture)
    assert [record.number for record in read_records(tmp_path / "a.mlvc") if record.is_keyframe] == [
        0,
        *range(2, 30, 3),
    ]
    assert measure_psnr(tmp_path / "a.mlvc", pictures).min() > 30
    for index, picture in enumerate(decode_pictures(tmp_path / "a.mlvc")):
        assert np.argmax([compute_psnr(picture, source) for source in pictures]) == index


def create_zero_input_fault(name):
    """Simulates a runtime that keeps reading the first buffer that was bound."""
    return lambda job: job.inputs[name].fill(0)


def transpose_reference(job):
    reference = job.inputs["ref_feature"]
    job.inputs["ref_feature"] = reference.transpose(0, 2, 3, 1).reshape(reference.shape)


def corrupt_one_value(job):
    job.outputs["feature"][0, 7, -1, -1] += 0.2


def write_nan_in_last_frame(job):
    if job.inputs["token"].max() == TOKENS[4]:
        job.outputs["memory"][0, 0, 0, 0] = np.nan


def flip_picture(job):
    job.inputs["x"] = job.inputs["x"][:, :, ::-1].copy()


@pytest.mark.parametrize(
    ("hook", "fault", "cause"),
    [
        (
            "before_job",
            create_zero_input_fault("ref_feature"),
            "reference differs from the CPU's by .*, in frame 1",
        ),
        (
            "before_job",
            create_zero_input_fault("ref_memory"),
            "reference differs from the CPU's by .*, in frame [23]",
        ),
        ("before_job", transpose_reference, "reference differs"),
        ("before_job", flip_picture, "symbols differ"),
        ("after_job", corrupt_one_value, "reference differs"),
        ("after_job", write_nan_in_last_frame, "reference differs from the CPU's by nan"),
        ("after_job", fail_job, r"rknn_run returned -2: execution timed out \(E RKNN: failed to submit\)"),
        ("after_job", crash_process, "the probe crashed: Aborted"),
    ],
)
def test_validation_rejects_a_faulty_resident_back_end(fake_npu, model, hook, fault, cause):
    setattr(fake_npu, hook, lambda job: job.is_resident and fault(job))
    with pytest.raises(BackendError, match=f"npu-resident failed: .*{cause}"):
        open_backend(model, "encoder", SIZE, "npu-resident")


def test_validation_compares_every_distinct_band(fake_npu, model):
    fake_npu.install_builds(SIZE, 3)
    fake_npu.after_job = lambda job: job.core_mask == 2 and corrupt_one_value(job)
    with pytest.raises(BackendError, match="of band 2"):
        open_backend(model, "encoder", SIZE, "npu-resident", 3)


def test_validation_compares_decoded_pictures(fake_npu, model):
    fake_npu.after_job = lambda job: job.outputs["x_hat"].fill(1024)
    with pytest.raises(BackendError, match="the picture differs"):
        open_backend(model, "decoder", SIZE, "npu-resident")


def test_the_probe_times_out_on_a_hung_back_end(fake_npu, model, monkeypatch):
    monkeypatch.setattr(probe, "PROBE_TIMEOUT_SECONDS", 1)
    fake_npu.before_job = fake_npu.hang_job
    with pytest.raises(BackendError, match="the probe timed out after 1 s"):
        open_backend(model, "encoder", SIZE, "npu-resident")


def test_auto_selects_the_fastest_valid_back_end_and_reports_the_reason(fake_npu, model):
    def describe_selection():
        backend = open_backend(model, "encoder", SIZE)
        return f"{backend.name}: {backend.reason}"

    assert describe_selection().startswith("npu-resident: output matches the CPU")
    fake_npu.tensor_format = 1
    assert "npu-lite: output matches" in (selection := describe_selection())
    assert "runtime 2.5.0 (fake), driver 0.9.8); npu-resident failed: the runtime gives" in selection
    fake_npu.init_status = -6
    assert (selection := describe_selection()).startswith(
        "cpu: npu-resident failed: rknn_init returned -6: the runtime cannot"
    )
    assert "npu-lite failed: rknn-toolkit-lite2 failed: init_runtime failed" in selection
    with pytest.raises(BackendError, match="returned -6"):
        open_backend(model, "encoder", SIZE, "npu")


def test_a_missing_runtime_or_build_falls_back_to_the_cpu(fake_npu, model, monkeypatch):
    backend = open_backend(model, "encoder", Size(960, 540))
    assert backend.name == "cpu"
    assert backend.bands == 1
    assert backend.reason.endswith("run: mlvcd model compile dash --size 960x540 --bands 2")
    monkeypatch.setenv("MLVCD_LIBRKNNRT", "/nowhere/librknnrt.so")
    assert "cannot load the NPU's runtime" in open_backend(model, "encoder", SIZE).reason


def test_decoding_with_auto_does_not_use_the_npu(fake_npu, tmp_path, recorded):
    (tmp_path / "a.mlvc").write_bytes(recorded)
    assert len(decode_pictures(tmp_path / "a.mlvc", "auto")) == 30
    assert not fake_npu.jobs


@both_backends
def test_contexts_are_destroyed_with_their_encoder(fake_npu, model, backend_name):
    gc.disable()
    try:
        encoder = create_encoder(open_backend(model, "encoder", SIZE, backend_name), Gop())
        encoder.analyze_frame(create_blocks(SIZE), 30, encoder.payload.create_symbols())
        assert fake_npu.contexts
        del encoder
        wait_until(lambda: not fake_npu.contexts)
    finally:
        gc.enable()


def test_only_the_tensors_that_the_cpu_touches_are_synchronised(fake_npu, model, tmp_path, pictures):
    write_mlvc(tmp_path / "a.mlvc", pictures[:3], backend="npu-resident")
    (build,) = find_network_spec(model, "encoder", SIZE, 1).builds
    shapes = build.inputs | build.outputs
    host_tensors = shapes.keys() - {"ref_feature", "ref_memory", "feature", "memory"}
    expected_bytes = sum(2 * shapes[name][0] * get_plane_size(shapes[name]) for name in host_tensors)
    assert fake_npu.jobs[-1].synced_bytes - fake_npu.jobs[-2].synced_bytes == expected_bytes


def test_the_fake_detects_a_missing_sync_after_the_slots_are_zeroed(fake_npu, model, monkeypatch):
    spec, references = find_network_spec(model, "encoder", SIZE, 1), []
    fake_npu.before_job = lambda job: references.append(job.inputs["ref_feature"])
    ResidentSession(spec.builds[0], 0).run(ZERO_SLOT, ZERO_SLOT, 0)
    monkeypatch.setattr(RknnContext, "sync_to_device", lambda *_: None)
    ResidentSession(spec.builds[0], 0).run(ZERO_SLOT, ZERO_SLOT, 0)
    assert not references[0].any()
    assert np.isnan(references[1]).all()


def test_the_fake_rejects_aliased_or_wrongly_sized_memory(fake_npu, model):
    context = RknnContext(find_network_spec(model, "encoder", SIZE, 1).builds[0].content, 0)
    attributes = {attribute.name.decode(): attribute for attribute in context.query_native_attributes()}
    memories = {name: context.allocate(attribute.size_with_stride) for name, attribute in attributes.items()}
    with pytest.raises(BackendError, match="rknn_set_io_mem returned -5"):
        context.bind(memories["memory"], attributes["feature"])
    for name, attribute in attributes.items():
        context.bind(memories["ref_feature" if name == "feature" else name], attribute)
    with pytest.raises(BackendError, match="rknn_run returned -9"):
        context.run()
