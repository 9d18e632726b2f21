"""What `hvdnb doctor` and `%hvd doctor` do with their flags."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import replace

from hvdnb.client.cluster import Cluster
from hvdnb.tools.doctor import bug_report
from hvdnb.tools.doctor.examination import examine
from hvdnb.tools.doctor.gpu_trials import examine_gpus
from hvdnb.tools.doctor.report import DoctorReport


def run_doctor(arguments: argparse.Namespace, cluster: Cluster | None = None) -> DoctorReport:
    if arguments.report:
        bug_report.check_destination(arguments.report)
    framework = arguments.framework or (cluster._spec.framework if cluster else "tensorflow")
    findings = examine(arguments.data, cluster, framework)
    if arguments.gpu:
        with redirect_stdout(sys.stderr):  # The workers may print.
            found = examine_gpus(cluster, framework)
        trials = [replace(finding, hosts=tuple(findings.hosts)) for finding in found]
        findings = replace(findings, findings=[*findings.findings, *trials])
    print(findings.as_json() if arguments.json else findings.as_text())
    if arguments.report:
        print(bug_report.write_bug_report(arguments.report, findings), file=sys.stderr)
    return findings
