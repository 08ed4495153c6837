"""Times the encoder and decoder graphs on every NPU runtime, with the frames of the start-up validation."""

import time
from contextlib import suppress

from mlvcd.errors import BackendError, ModelError
from mlvcd.inference.backends import Backend
from mlvcd.inference.npu.build_lookup import find_network_spec
from mlvcd.inference.npu.runtimes import NPU_BACKENDS
from mlvcd.inference.npu.validation import validate_backend
from mlvcd.model.package import ROLES


def benchmark_npu_runtimes(backend: Backend) -> dict[str, float]:
    """A runtime that fails is omitted from the results; `mlvcd doctor` reports the cause."""
    model, results = backend.model, {}
    for role in ROLES:
        for runtime in NPU_BACKENDS:
            with suppress(BackendError, ModelError):
                start_time = time.perf_counter()
                setup = find_network_spec(model, role, backend.size, backend.bands)
                results[f"{role}_{runtime}_ms"] = (
                    1000 * validate_backend(model, role, setup, runtime).frame_seconds
                )
                if (role, runtime) == ("encoder", backend.name):
                    results["check_seconds"] = time.perf_counter() - start_time
    return results
