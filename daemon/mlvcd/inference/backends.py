"""Selects the back end that runs a model's graph, and creates encoders and decoders on it."""

from dataclasses import dataclass

from mlvcd.codec.adaptive_quantization import AdaptiveQuantizer
from mlvcd.codec.container import Header
from mlvcd.codec.decoder import Decoder
from mlvcd.codec.encoder import Encoder
from mlvcd.codec.gop import Gop
from mlvcd.codec.rate_control import RateController
from mlvcd.errors import BackendError, ModelError, UsageError
from mlvcd.inference.banded_network import BandedNetwork
from mlvcd.inference.cpu import create_cpu_network
from mlvcd.inference.npu import librknnrt
from mlvcd.inference.npu.build_lookup import find_network_spec
from mlvcd.inference.npu.hardware import is_rk3588
from mlvcd.inference.npu.runtimes import NPU_BACKENDS, get_default_bands
from mlvcd.inference.npu.validation import validate_backend
from mlvcd.model.package import Model, Role
from mlvcd.units.limits import MAX_BANDS, check_range
from mlvcd.units.size import Size

CPU = "cpu"
# Maps each name that a user may request to the back ends to try, in order.
BACKENDS = {
    "auto": [*NPU_BACKENDS, CPU],
    "npu": [*NPU_BACKENDS],
    **{name: [name] for name in (*NPU_BACKENDS, CPU)},
}


@dataclass(frozen=True)
class Backend:
    model: Model
    size: Size
    network: BandedNetwork
    name: str
    reason: str  # why this back end was selected, and why any faster one was not
    is_fallback: bool = False  # true for the CPU on a machine where the NPU was expected to work

    @property
    def bands(self) -> int:
        return len(self.network.bands)


def check_backend_name(name: str) -> None:
    if name not in BACKENDS:
        raise UsageError(f"there is no back end {name!r}; choose from {', '.join(BACKENDS)}")


def open_backend(
    model: Model, role: Role, size: Size, requested: str = "auto", bands: int | None = None, threads: int = 0
) -> Backend:
    """Open the fastest working back end among those `requested`. `bands` defaults to its preferred count."""
    check_backend_name(requested)
    if bands is not None:
        bands = check_range("bands", bands, 1, MAX_BANDS)
    reason, is_fallback = "selected explicitly", False
    if candidates := [name for name in BACKENDS[requested] if name != CPU]:
        try:
            return _open_npu(model, role, size, candidates, bands or get_default_bands(size))
        except (BackendError, ModelError) as error:
            if CPU not in BACKENDS[requested]:
                raise
            reason, is_fallback = str(error), is_rk3588() or not isinstance(error, librknnrt.LibraryLoadError)
    return Backend(
        model, size, create_cpu_network(model, role, size, bands or 1, threads), CPU, reason, is_fallback
    )


def _open_npu(model: Model, role: Role, size: Size, candidates: list[str], bands: int) -> Backend:
    librknnrt.load_library()  # fails at once without a runtime, before any build is read
    spec = find_network_spec(model, role, size, bands)
    failures: list[str] = []
    for name in candidates:
        try:
            result = validate_backend(model, role, spec, name)
            return Backend(model, size, spec.create_network(name), name, "; ".join([str(result), *failures]))
        except BackendError as error:
            failures.append(f"{name} failed: {error}")
    raise BackendError("; ".join(failures))


def create_encoder(backend: Backend, gop: Gop, q_shift: bool = True) -> Encoder:
    model = backend.model
    return Encoder(
        backend.network,
        model.create_payload_coder(backend.size, backend.bands),
        model.get_quality_offsets(q_shift),
        AdaptiveQuantizer(model.manifest.keyframe_boost, model.manifest.noise_row),
        gop,
    )


def create_rate_controller(backend: Backend) -> RateController:
    return RateController(backend.model.manifest.rate, backend.size.width * backend.size.height)


def create_decoder(backend: Backend, header: Header) -> Decoder:
    model, size = backend.model, backend.size
    return Decoder(
        backend.network,
        model.create_payload_coder(size, header.bands),
        model.get_quality_offsets(header.q_shift),
        size,
        header.bands,
    )


def open_decoder_backend(model: Model, header: Header, requested: str = "auto", threads: int = 0) -> Backend:
    """For decoding, "auto" selects the CPU, which leaves the NPU to the recorder's real-time work."""
    requested = CPU if requested == "auto" else requested
    return open_backend(model, "decoder", header.video.size, requested, header.bands, threads)
