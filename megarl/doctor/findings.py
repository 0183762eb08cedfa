"""What the doctor has found, as text and as JSON."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from megarl.doctor.ranks import Member

_SHOWN_PLACES = 8


@dataclass(frozen=True)
class Finding:
    """Something that is wrong in one place."""

    check: str
    place: str
    text: str
    fix: str
    is_problem: bool = True  # False: a warning, since many runs would work


@dataclass
class Report:
    """A line for each check, and the findings."""

    summaries: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(finding.is_problem for finding in self.findings)

    def problem(self, check: str, place: str, text: str, fix: str) -> None:
        self.findings.append(Finding(check, place, text, fix))

    def warning(self, check: str, place: str, text: str, fix: str) -> None:
        self.findings.append(Finding(check, place, text, fix, is_problem=False))

    def as_json(self) -> str:
        findings = [asdict(finding) for finding in self.findings]
        return json.dumps({"ok": self.ok, "checks": self.summaries, "findings": findings}, indent=2)

    def as_text(self) -> str:
        lines = [
            f"{self._mark(check):<8} {check:<9} {summary}"
            for check, summary in self.summaries.items()
        ]
        places = defaultdict(list)  # equal findings are said once
        for finding in sorted(self.findings, key=lambda finding: not finding.is_problem):
            places[finding.is_problem, finding.text, finding.fix].append(finding.place)
        for (is_problem, text, fix), names in places.items():
            kind = "Problem" if is_problem else "Warning"
            lines += ["", f"{kind}, {listed(names)}: {text}.", f"  {fix}"]
        if self.ok:
            lines += ["", "No problem found."]
        return "\n".join(lines)

    def _mark(self, check: str) -> str:
        kinds = {finding.is_problem for finding in self.findings if finding.check == check}
        if not kinds:
            return "ok"
        return "PROBLEM" if True in kinds else "warning"


def rank_name(member: Member) -> str:
    return f"{member.host} (rank {member.rank})"


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _SHOWN_PLACES} more" if len(names) > _SHOWN_PLACES else ""
    return ", ".join(names[:_SHOWN_PLACES]) + more
