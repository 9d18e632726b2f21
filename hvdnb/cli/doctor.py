"""`hvdnb doctor`"""

import argparse

from hvdnb.tools.doctor.command import run_doctor
from hvdnb.tools.doctor.options import add_doctor_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_doctor_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return 1 if run_doctor(arguments).status == "problem" else 0
