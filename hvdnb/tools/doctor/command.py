"""What `hvdnb doctor` and `%hvd doctor` do with their flags."""

import argparse
import sys

from hvdnb.client.cluster import Cluster
from hvdnb.tools.doctor import bug_report
from hvdnb.tools.doctor.examination import examine
from hvdnb.tools.doctor.report import DoctorReport


def run_doctor(arguments: argparse.Namespace, cluster: Cluster | None = None) -> DoctorReport:
    if arguments.report:
        bug_report.check_destination(arguments.report)
    findings = examine(arguments.data, cluster)
    print(findings.as_json() if arguments.json else findings.as_text())
    if arguments.report:
        print(bug_report.write_bug_report(arguments.report, findings), file=sys.stderr)
    return findings
