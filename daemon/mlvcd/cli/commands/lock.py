from argparse import Namespace

from mlvcd.cli.output import print_result
from mlvcd.control.client import send_command


def main(arguments: Namespace) -> None:
    response = send_command("lock", arguments.socket, label=arguments.label)
    text = "locked event {event}, from {before:g} s before now to {after:g} s after".format_map(response)
    print_result(arguments.json, response, text)
