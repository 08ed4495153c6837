from argparse import Namespace
from base64 import b64decode

from mlvcd.cli.output import print_result
from mlvcd.control.client import send_command
from mlvcd.errors import UsageError
from mlvcd.util.atomic_file import write_atomically


def main(arguments: Namespace) -> None:
    path = arguments.output
    if path.suffix.lower() not in (".jpg", ".jpeg"):
        raise UsageError(f"output {path} must end in .jpg")
    response = send_command("snapshot", arguments.socket, camera=arguments.camera)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b64decode(response.pop("jpeg")))
    text = "{}: {camera} at {width}x{height}".format(path, **response)
    print_result(arguments.json, {**response, "path": str(path)}, text)
