"""What a verification has found. It loads no framework, since the notebook may pull it."""

from dataclasses import dataclass, field
from enum import StrEnum
from html import escape

from hvdnb.config.values import count_of, format_table


class Part(StrEnum):
    """What is compared."""

    TRAINING = "training"
    EVALUATION = "evaluation"
    PREDICTION = "prediction"


@dataclass(frozen=True)
class Measurement:
    """One quantity, such as the gradients or a metric, in both runs."""

    name: str
    # The largest in any number, and that of all numbers as a fraction of their size.
    difference: float
    relative: float
    differs: bool
    # The two values, or the weight that differs most.
    detail: str = ""
    # Its size when distributed, over its size in one process.
    ratio: float = 1.0

    def __str__(self) -> str:
        detail = f", {self.detail}" if self.detail else ""
        return f"{self.name} by {self.difference:.2g} ({100 * self.relative:.3g}%{detail})"


@dataclass(frozen=True)
class Result:
    """Of one part."""

    part: Part
    measurements: list[Measurement] = field(default_factory=list)
    cause: str = ""
    remedy: str = ""
    # Why nothing was measured.
    obstacle: str = ""

    @property
    def differences(self) -> list[Measurement]:
        return [each for each in self.measurements if each.differs]


@dataclass(frozen=True, repr=False)
class Report:
    """What `hvdnb.verify` returns. `ok` is true if something was compared, and nothing differs."""

    model: str
    workers: int
    results: list[Result]
    # What may differ, and was left out of the comparison.
    set_aside: list[str]

    @property
    def ok(self) -> bool:
        was_compared = any(result.measurements for result in self.results)
        return was_compared and not any(result.differences for result in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join([self._headline(), format_table(self._rows()), *self._remarks()])

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        table = "".join(
            "<tr>"
            + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
            + "</tr>"
            for tag, row in [("th", header), *(("td", row) for row in rows)]
        )
        remarks = "".join(f"<p>{escape(remark)}</p>" for remark in self._remarks())
        return f"<p><b>{escape(self._headline())}</b></p><table>{table}</table>{remarks}"

    def _headline(self) -> str:
        subject = f"{self.model!r} on {count_of(self.workers, 'worker')}"
        if self.ok:
            return f"{subject} gives the results of a single process."
        if any(result.differences for result in self.results):
            return f"{subject} differs from one process."
        return f"{subject} could not be compared."

    def _rows(self) -> list[list[str]]:
        rows = [["part", "quantity", "difference", "relative", "result", ""]]
        for result in self.results:
            for each in result.measurements:
                amounts = [f"{each.difference:.2g}", f"{each.relative:.2g}"]
                verdict = ["differs", each.detail] if each.differs else ["equal", ""]
                rows.append([result.part.value, each.name, *amounts, *verdict])
            if not result.measurements:
                rows.append([result.part.value, "", "", "", "not compared", ""])
        return rows

    def _remarks(self) -> list[str]:
        remarks = [f"{result.cause} {result.remedy}" for result in self.results if result.cause]
        remarks += [
            f"The {result.part} was not compared: {result.obstacle}."
            for result in self.results
            if result.obstacle
        ]
        if self.set_aside:
            remarks.append(f"Set aside, since they may differ: {', '.join(self.set_aside)}.")
        return list(dict.fromkeys(remarks))
