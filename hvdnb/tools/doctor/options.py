"""The flags that `hvdnb doctor` and `%hvd doctor` share."""

import argparse


def add_doctor_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="PATH",
        help="where the data lies; may be repeated (default: the working folder and $HVDNB_DATA)",
    )
