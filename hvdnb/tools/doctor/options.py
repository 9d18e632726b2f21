"""The flags that `hvdnb doctor` and `%hvd doctor` share."""

import argparse
from pathlib import Path


def add_doctor_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--gpu", action="store_true", help="also train on the GPUs, and try the usual faults"
    )
    parser.add_argument(
        "--framework",
        choices=("tensorflow", "torch"),
        help="the one to check (default: that of the workers, or tensorflow)",
    )
    parser.add_argument(
        "--report",
        type=lambda text: Path(text).expanduser(),
        metavar="FILE",
        help="also write versions, findings and logs to a file, for a bug report",
    )
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="PATH",
        help="where the data lies; may be repeated (default: the working folder and $HVDNB_DATA)",
    )
