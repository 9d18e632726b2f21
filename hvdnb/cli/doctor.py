"""`hvdnb doctor`"""

import argparse

from hvdnb.tools.doctor.examination import examine
from hvdnb.tools.doctor.options import add_doctor_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_doctor_options(parser)


def run(arguments: argparse.Namespace) -> int:
    report = examine(arguments.data)
    print(report.as_json() if arguments.json else report.as_text())
    return 1 if report.status == "problem" else 0
