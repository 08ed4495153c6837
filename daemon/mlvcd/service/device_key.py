"""Locates and loads the device key, which is stored on the machine and never in the store."""

import os
from pathlib import Path

from mlvcd.errors import MlvcdError, UsageError, describe_error
from mlvcd.store.log.keys import DeviceKey, load_or_create_key

SERVICE_KEY_PATH = Path("/var/lib/mlvcd-key/device.pem")


def get_default_key_path() -> Path:
    """The path for a recorder that this user starts. The systemd unit creates the service's directory."""
    if os.environ.get("STATE_DIRECTORY") == str(SERVICE_KEY_PATH.parent):
        return SERVICE_KEY_PATH
    # platformdirs and `Path.expanduser` raise without a home directory, which must not prevent recording.
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path("/", state_home, "mlvcd", SERVICE_KEY_PATH.name)


def check_key_outside_store(key: Path, store_root: Path) -> None:
    if key.resolve().is_relative_to(store_root.resolve()):
        raise UsageError(f"the key {key} would be in the store; set key under [evidence] to another disk")


def load_signing_key(path: Path) -> tuple[DeviceKey, str | None]:
    """Returns the key and a warning. An unusable key is replaced by a temporary one, so recording starts."""
    try:
        return load_or_create_key(path), None
    except (OSError, MlvcdError) as error:
        return (
            DeviceKey(),
            f"signing with a temporary key; cannot use the device key: {describe_error(error)}",
        )
