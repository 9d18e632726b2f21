"""`hvdnb plan`"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from hvdnb.config.arguments import add_start_options, start_options
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.preview import preview_placements
from hvdnb.placement.lscpu import read_lscpu
from hvdnb.placement.table import describe_placements


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lscpu", type=Path, metavar="FILE", help="a compute node's `lscpu -p`")
    parser.add_argument("--json", action="store_true", help="print a list with an object per rank")
    add_start_options(parser)


def run(arguments: argparse.Namespace) -> int:
    spec = ClusterSpec.from_options(start_options(arguments))
    placements = preview_placements(spec, read_lscpu(arguments.lscpu) if arguments.lscpu else ())
    if arguments.json:
        print(json.dumps([asdict(placement) for placement in placements]))
    else:
        print(describe_placements(placements, spec))
    return 0
