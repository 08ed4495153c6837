"""ctypes bindings for librknnrt.so, Rockchip's runtime. The GIL is released during a job."""

import ctypes
import os
import re
import weakref
from collections.abc import Iterator
from ctypes import CDLL, POINTER, Structure, byref, c_char, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from ctypes.util import dllist
from pathlib import Path
from typing import Any, cast

from mlvcd.errors import BackendError
from mlvcd.inference.npu.builds import get_cache_directories

LIBRARY_NAME, LIBRARY_VARIABLE = "librknnrt.so", "MLVCD_LIBRKNNRT"
VERSION_BANNER = re.compile(rb"librknnrt version: (\d{1,9})\.(\d{1,9})\.(\d{1,9})")

# Flags of rknn_init. Without them, each job synchronises the CPU's cache for every bound tensor.
DISABLE_INPUT_SYNC, DISABLE_OUTPUT_SYNC = 0x4000, 0x8000
TO_DEVICE, FROM_DEVICE = 1, 2  # modes of rknn_mem_sync: write the cache back, or invalidate it

QUERY_COUNTS, QUERY_VERSIONS, QUERY_NATIVE_INPUT, QUERY_NATIVE_OUTPUT = 0, 5, 8, 9
NC1HWC2, FLOAT16 = 2, 1

ERROR_MESSAGES = {
    -1: "execution failed",
    -2: "execution timed out",
    -3: "no NPU is accessible to this user",
    -4: "the NPU is out of memory",
    -5: "a parameter is invalid",
    -6: "the runtime cannot read the build, and may be too old",
    -7: "the context is invalid",
    -8: "an input is invalid",
    -9: "an output is invalid",
    -10: "the runtime and the driver do not match",
    -13: "this chip is not an RK3588",
}


class LibraryLoadError(BackendError):
    """The runtime is missing or unusable, as on any machine without an NPU."""


class TensorAttribute(Structure):
    _fields_ = (
        ("index", c_uint32),
        ("rank", c_uint32),
        ("dims", c_uint32 * 16),
        ("name", c_char * 256),
        ("elements", c_uint32),
        ("size", c_uint32),
        ("format", c_int32),
        ("type", c_int32),
        ("quantisation", c_int32),
        ("fraction_length", ctypes.c_int8),
        ("zero_point", c_int32),
        ("scale", ctypes.c_float),
        ("width_stride", c_uint32),
        ("size_with_stride", c_uint32),
        ("pass_through", ctypes.c_uint8),
        ("height_stride", c_uint32),
    )


class TensorMemory(Structure):
    _fields_ = (
        ("address", c_void_p),
        ("physical_address", c_uint64),
        ("descriptor", c_int32),
        ("offset", c_int32),
        ("size", c_uint32),
        ("flags", c_uint32),
        ("private", c_void_p),
    )


class _TensorCounts(Structure):
    _fields_ = (("inputs", c_uint32), ("outputs", c_uint32))


class _SdkVersions(Structure):
    _fields_ = (("runtime", c_char * 256), ("driver", c_char * 256))


_ARGUMENT_TYPES: dict[str, list[Any]] = {
    "rknn_init": [POINTER(c_uint64), c_char_p, c_uint32, c_uint32, c_void_p],
    "rknn_destroy": [c_uint64],
    "rknn_set_core_mask": [c_uint64, c_int32],
    "rknn_query": [c_uint64, c_int32, c_void_p, c_uint32],
    "rknn_create_mem": [c_uint64, c_uint32],
    "rknn_destroy_mem": [c_uint64, POINTER(TensorMemory)],
    "rknn_set_io_mem": [c_uint64, POINTER(TensorMemory), POINTER(TensorAttribute)],
    "rknn_mem_sync": [c_uint64, POINTER(TensorMemory), c_int32],
    "rknn_run": [c_uint64, c_void_p],
}


def _find_library() -> str:
    """The path in MLVCD_LIBRKNNRT, else mlvcd's private copy, else the name of the system's copy."""
    private_copies = (cache.absolute() / LIBRARY_NAME for cache in get_cache_directories())
    readable = (str(path) for path in private_copies if os.access(path, os.R_OK))
    return os.environ.get(LIBRARY_VARIABLE) or next(readable, LIBRARY_NAME)


def get_library_path() -> Path:
    """The file that `load_library` loads, as resolved by the dynamic linker."""
    name = load_library()._name
    return Path(name if "/" in name else next((p for p in dllist() if Path(p).name == name), name)).absolute()


def read_library_version(path: Path) -> tuple[int, ...] | None:
    """Parse the file's banner, since a runtime that is too old cannot create a context to query."""
    match = VERSION_BANNER.search(path.read_bytes())
    return tuple(map(int, match.groups())) if match else None


def load_library() -> CDLL:
    name = _find_library()
    try:
        library: Any = CDLL(name)
        # These calls are short, so they keep the GIL: reacquiring it would delay the job.
        for function in ("rknn_set_io_mem", "rknn_mem_sync"):
            setattr(library, function, getattr(ctypes.PyDLL(name), function))
        for function, arguments in _ARGUMENT_TYPES.items():
            getattr(library, function).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise LibraryLoadError(f"cannot load the NPU's runtime: {error}") from None
    library.rknn_create_mem.restype = POINTER(TensorMemory)
    return cast(CDLL, library)


def _check_status(function: str, result: int) -> None:
    if result:
        raise BackendError(f"{function} returned {result}: {ERROR_MESSAGES.get(result, 'unknown error')}")


def _destroy_context(library: CDLL, handle: c_uint64, memories: list[TensorMemory]) -> None:
    for memory in memories:
        library.rknn_destroy_mem(handle, memory)
    library.rknn_destroy(handle)


class RknnContext:
    """One build on the cores of `core_mask`. The context and its memory are freed when it is collected."""

    def __init__(self, content: bytes, core_mask: int) -> None:
        self._library, self._handle = load_library(), c_uint64()
        self._memories: list[TensorMemory] = []
        flags = DISABLE_INPUT_SYNC | DISABLE_OUTPUT_SYNC
        status = self._library.rknn_init(byref(self._handle), content, len(content), flags, None)
        _check_status("rknn_init", status)
        # Skipped at exit, when a thread may still be running a job.
        weakref.finalize(self, _destroy_context, self._library, self._handle, self._memories).atexit = False
        self._call("rknn_set_core_mask", core_mask)

    def _call(self, function: str, *arguments: object) -> None:
        _check_status(function, getattr(self._library, function)(self._handle, *arguments))

    def _query[S: Structure](self, query: int, result: S) -> S:
        self._call("rknn_query", query, byref(result), ctypes.sizeof(result))
        return result

    def query_versions(self) -> tuple[str, str]:
        """The runtime's version and the driver's."""
        versions = self._query(QUERY_VERSIONS, _SdkVersions())
        return versions.runtime.decode(errors="replace"), versions.driver.decode(errors="replace")

    def query_native_attributes(self) -> Iterator[TensorAttribute]:
        """The attributes of all inputs and outputs, set up for binding memory in the NPU's native layout."""
        counts = self._query(QUERY_COUNTS, _TensorCounts())
        for index in range(counts.inputs):
            attribute = self._query(QUERY_NATIVE_INPUT, TensorAttribute(index))
            attribute.pass_through = 1
            yield attribute
        for index in range(counts.outputs):
            yield self._query(QUERY_NATIVE_OUTPUT, TensorAttribute(index))

    def allocate(self, size: int) -> TensorMemory:
        pointer = self._library.rknn_create_mem(self._handle, size)
        _check_status("rknn_create_mem", 0 if pointer else -4)
        self._memories.append(pointer.contents)
        return self._memories[-1]

    def bind(self, memory: TensorMemory, attribute: TensorAttribute) -> None:
        self._call("rknn_set_io_mem", memory, attribute)

    def sync_to_device(self, memory: TensorMemory) -> None:
        """Call this after every write by the CPU."""
        self._call("rknn_mem_sync", memory, TO_DEVICE)

    def sync_from_device(self, memory: TensorMemory) -> None:
        """Call this before the CPU reads what a job wrote. It discards writes that were not synchronised."""
        self._call("rknn_mem_sync", memory, FROM_DEVICE)

    def run(self) -> None:
        """Run one job. This blocks without a timeout."""
        self._call("rknn_run", None)
