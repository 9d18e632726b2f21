"""All findings of one examination, as text and as JSON."""

import json
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass

from hvdnb.config.values import count_of
from hvdnb.tools.doctor.finding import Finding, Status, name_hosts

FORMAT = 1
_WIDTH = 100
_INDENT = " " * 21


@dataclass(frozen=True)
class DoctorReport:
    """The findings, and the checks that could not be made."""

    hosts: list[str]
    findings: list[Finding]
    left_out: list[str]

    @property
    def status(self) -> Status:
        found = {finding.status for finding in self.findings}
        return "problem" if "problem" in found else "warning" if "warning" in found else "ok"

    def as_json(self) -> str:
        return json.dumps({"format": FORMAT, "status": self.status, **asdict(self)}, indent=2)

    def as_text(self) -> str:
        lines = [line for finding in self.findings for line in self._lines(finding)]
        lines += ["", *(f"Left out: {what}" for what in self.left_out)]
        counts = Counter(finding.status for finding in self.findings)
        problems, warnings = counts["problem"], counts["warning"]
        lines.append(
            f"{count_of(problems, 'problem')} and {count_of(warnings, 'warning')} "
            f"on {name_hosts(self.hosts)}."
        )
        return "\n".join(lines)

    def _lines(self, finding: Finding) -> list[str]:
        is_everywhere = set(finding.hosts) >= set(self.hosts)
        where = "" if is_everywhere else f"[{name_hosts(finding.hosts)}] "
        paragraphs = (where + finding.detail).splitlines()
        if finding.remedy:
            paragraphs.append(f"Remedy: {finding.remedy}")
        # Paths and flags stay whole, so that they can be copied.
        wrapper = textwrap.TextWrapper(
            _WIDTH - len(_INDENT), break_long_words=False, break_on_hyphens=False
        )
        first, *rest = (line for paragraph in paragraphs for line in wrapper.wrap(paragraph))
        heading = f"{finding.status:<8} {finding.check}".ljust(len(_INDENT))
        return [heading + first, *(_INDENT + line for line in rest)]
