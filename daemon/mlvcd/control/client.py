"""Sends one command to a running recorder. Commands import this at start-up, so its imports are minimal."""

import json
import socket
import struct
import sys
from pathlib import Path
from typing import Any

from mlvcd.control.address import encode_socket_address, find_socket_path
from mlvcd.errors import MlvcdError

TIMEOUT_SECONDS = 40  # longer than the recorder waits for a keyframe
MAX_RESPONSE_BYTES = 1 << 25  # fits a snapshot of noise at the maximum resolution


class RecorderTimeoutError(MlvcdError):
    """The control socket exists, but the recorder did not accept the connection or respond in time."""


def send_command(
    command: str, socket_path: Path | None = None, *, timeout: float = TIMEOUT_SECONDS, **arguments: object
) -> dict[str, Any]:
    """Returns the recorder's response, or raises `MlvcdError` if its `ok` field is false."""
    if sys.platform != "linux":
        raise MlvcdError("no recorder is listening; it runs only on Linux")
    socket_path = socket_path or find_socket_path()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            # SO_SNDTIMEO bounds the wait for a full backlog; with `settimeout`, `connect` would fail at once.
            timeval = struct.pack("ll", *divmod(round(timeout * 1e6), 10**6))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
            connection.connect(encode_socket_address(socket_path))
            connection.settimeout(timeout)
            connection.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
            with connection.makefile("rb") as stream:
                line = stream.readline(MAX_RESPONSE_BYTES)
        response = dict(json.loads(line))
    except FileNotFoundError, ConnectionRefusedError:
        raise MlvcdError(
            f"no recorder is listening at {socket_path}; start one, or pass its --socket"
        ) from None
    except PermissionError:
        raise MlvcdError(f"{socket_path}: permission denied; add the user to the recorder's group") from None
    except TimeoutError, BlockingIOError:
        raise RecorderTimeoutError(f"the recorder at {socket_path} timed out after {timeout:g} s") from None
    except ConnectionError, ValueError, TypeError:
        raise MlvcdError(f"the server at {socket_path} closed the connection or sent invalid JSON") from None
    if not response.get("ok"):
        raise MlvcdError(str(response.get("error", "the recorder rejected the command")))
    return response
