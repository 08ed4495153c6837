"""The device's Ed25519 key. Public keys are written as 64 hex digits."""

import os
import re
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from mlvcd.errors import MlvcdError, UsageError
from mlvcd.util.atomic_file import write_atomically

MAX_KEY_FILE_BYTES = 4096
_PUBLIC_KEY_PATTERN = re.compile("[0-9a-f]{64}")


class DeviceKey:
    def __init__(self, private_key: Ed25519PrivateKey | None = None) -> None:
        self._private_key = private_key or Ed25519PrivateKey.generate()
        self.public_key = self._private_key.public_key().public_bytes_raw().hex()

    def sign_message(self, message: bytes) -> str:
        return b64encode(self._private_key.sign(message)).decode()

    def save_pem(self, path: Path) -> None:
        from cryptography.hazmat.primitives import serialization  # slow, and readers do not need it

        pem = self._private_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with write_atomically(path, 0o600, overwrite=False) as partial_path:
            partial_path.write_bytes(pem)


def load_key(path: Path) -> DeviceKey:
    from cryptography.hazmat.primitives import serialization

    with path.open("rb") as file:
        pem = file.read(MAX_KEY_FILE_BYTES)
    try:
        private_key = serialization.load_pem_private_key(pem, None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        private_key = None
    if not isinstance(private_key, Ed25519PrivateKey):
        raise MlvcdError(f"{path} is not an Ed25519 key in unencrypted PEM; move it to generate a new key")
    return DeviceKey(private_key)


def load_or_create_key(path: Path) -> DeviceKey:
    """Load the key at `path`. Generate it first if the file does not exist."""
    if not os.path.lexists(path):
        with suppress(FileExistsError):  # another recorder of this user created it concurrently
            DeviceKey().save_pem(path)
    return load_key(path)


def parse_public_key(text: str) -> str:
    """`text` is either the hex digits, or the path of a file that contains them."""
    digits = "".join(text.split()).lower()
    if not _PUBLIC_KEY_PATTERN.fullmatch(digits) and Path(text).is_file():
        with Path(text).open(encoding="utf-8-sig", errors="replace") as file:
            digits = "".join(file.read(MAX_KEY_FILE_BYTES).split()).lower()
    if not _PUBLIC_KEY_PATTERN.fullmatch(digits):
        raise UsageError(
            f"{text[:80]!r} is neither the 64 hex digits that `mlvcd key` prints nor a UTF-8 file of them"
        )
    return digits


def is_signed_by(public_key: str, signature: str, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key)).verify(
            b64decode(signature, validate=True), message
        )
    except InvalidSignature, ValueError, TypeError:
        return False
    return True
