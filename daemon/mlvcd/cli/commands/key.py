from argparse import Namespace

from mlvcd.cli.output import print_result
from mlvcd.control.client import send_command
from mlvcd.errors import MlvcdError
from mlvcd.service.device_key import SERVICE_KEY_PATH, get_default_key_path
from mlvcd.store.log.keys import load_key


def _find_public_key(arguments: Namespace) -> str:
    if arguments.file:
        return load_key(arguments.file).public_key
    try:
        return str(send_command("status", arguments.socket)["key"])
    except MlvcdError as error:
        if arguments.socket:
            raise
        for path in (SERVICE_KEY_PATH, get_default_key_path()):
            try:
                return load_key(path).public_key
            except FileNotFoundError, PermissionError:
                continue
        raise MlvcdError(f"found no key file that this user can read, and {error}") from None


def main(arguments: Namespace) -> None:
    public_key = _find_public_key(arguments)
    print_result(arguments.json, {"key": public_key}, public_key)
