from argparse import Namespace

from mlvcd.cli.output import format_quality, print_result
from mlvcd.control.client import send_command


def main(arguments: Namespace) -> None:
    response = send_command("set", arguments.socket, setting=arguments.setting, value=arguments.value)
    quality = format_quality(response["q"], response["target_bitrate"])
    print_result(arguments.json, response, f"{quality}, gop {response['gop']}")
