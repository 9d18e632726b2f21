"""`hvdnb stop`"""

import argparse

from hvdnb.client import registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="as `hvdnb list` shows it")


def run(arguments: argparse.Namespace) -> int:
    registry.find(arguments.name, also_holding=True).stop()
    print(f"{arguments.name} is stopped.")
    return 0
