"""Downloads a file and verifies its SHA-256."""

import hashlib
import re
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from mlvcd.errors import ModelError, UsageError, describe_error

TIMEOUT_SECONDS, CHUNK_BYTES, MAX_DOWNLOAD_BYTES = 30, 1 << 16, 400_000_000
CREDENTIALS_PATTERN = re.compile(r"[^/]*//([^/]*@|[^/:]*:\D.*@)")  # a password may contain a slash


def download_file(
    url: str, sha256: str, path: Path, on_progress: Callable[[int, int | None], object], offline_command: str
) -> None:
    """`on_progress` gets the received and expected bytes. Errors suggest `offline_command` instead."""
    if CREDENTIALS_PATTERN.match(url):  # urllib would parse the password as a port, and print it
        raise UsageError(f"a URL with a user name or password is not supported; use `{offline_command}`")
    digest, received = hashlib.sha256(), 0
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
            expected = int(response.headers.get("Content-Length", 0))
            while chunk := response.read(CHUNK_BYTES):
                received += file.write(chunk)
                digest.update(chunk)
                on_progress(received, expected or None)
                if max(received, expected) > MAX_DOWNLOAD_BYTES:
                    raise ModelError(f"{url} exceeds the download limit of {MAX_DOWNLOAD_BYTES} bytes")
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(error, HTTPError):
            error.close()  # releases the response
        cause = describe_error(
            reason if isinstance(reason := getattr(error, "reason", None), OSError) else error
        )
        raise ModelError(
            f"cannot download {url}: {cause}; use `{offline_command}` with a local copy"
        ) from None
    if received < expected:
        raise ModelError(f"the download of {url} was truncated after {received} of {expected} bytes")
    if digest.hexdigest() != sha256.strip().lower():
        raise ModelError(f"{url} has the SHA-256 {digest.hexdigest()}, not {sha256}; the file was not opened")
