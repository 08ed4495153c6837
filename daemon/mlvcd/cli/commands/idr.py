from argparse import Namespace

from mlvcd.cli.output import print_result
from mlvcd.control.client import send_command


def main(arguments: Namespace) -> None:
    response = send_command("idr", arguments.socket)
    print_result(arguments.json, response, "keyframe at frame {frame} of {segment}".format_map(response))
