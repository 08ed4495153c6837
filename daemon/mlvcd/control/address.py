"""The default paths of the control socket."""

import os
import tempfile
from pathlib import Path

from mlvcd.errors import MlvcdError, UsageError

SYSTEM_SOCKET = Path("/run/mlvcd/control.sock")
MAX_PATH_BYTES = 107


def get_user_socket_path() -> Path:
    """The path for a recorder that this user starts. The systemd unit creates the system directory."""
    if os.geteuid() == 0 or os.environ.get("RUNTIME_DIRECTORY") == str(SYSTEM_SOCKET.parent):
        return SYSTEM_SOCKET
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    directory = Path(runtime, "mlvcd") if runtime else Path(tempfile.gettempdir(), f"mlvcd-{os.geteuid()}")
    if directory.exists() and directory.lstat().st_uid != os.geteuid():
        raise MlvcdError(f"{directory} belongs to another user; pass --socket")
    return directory / SYSTEM_SOCKET.name


def find_socket_path() -> Path:
    """The path for a client: this user's socket if it exists, otherwise the system socket."""
    user_socket = get_user_socket_path()
    return user_socket if user_socket.exists() else SYSTEM_SOCKET


def encode_socket_address(path: Path) -> bytes:
    address = os.fsencode(path)
    if len(address) > MAX_PATH_BYTES:
        raise UsageError(f"the socket path {path} exceeds the limit of {MAX_PATH_BYTES} bytes")
    return address
