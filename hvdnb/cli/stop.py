"""`hvdnb stop`"""

import argparse

from hvdnb.client import registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="as `hvdnb list` shows it")


def run(arguments: argparse.Namespace) -> int:
    record = registry.find(arguments.name, also_holding=True)
    record.stop()
    if record.left_behind():
        return 1
    print(f"{arguments.name} is stopped.")
    return 0
