"""The results of `megarl verify`, as a table or as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Check:
    """One comparison. It holds if `error`, in the unit that `measure` names, is within `limit`."""

    name: str
    measure: str
    error: float
    limit: float
    tensor: str | None = None  # the first that differs, or else the one nearest its limit

    @property
    def ok(self) -> bool:
        return self.error <= self.limit  # false for NaN


def first_failure_or_worst(checks: Sequence[Check]) -> Check:
    """The first check that fails, or else the one that comes nearest to its limit."""
    for check in checks:
        if not check.ok:
            return check
    return max(checks, key=lambda check: check.error / check.limit)


def as_table(setup: str, checks: Sequence[Check]) -> str:
    """The line `setup`, a row for each check, and a verdict."""
    rows = [["check", "measure", "error", "limit", "", ""]]
    rows += [_cells(check) for check in checks]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join([setup, "", *lines, "", _verdict(checks)])


def as_json(setup: str, checks: Sequence[Check]) -> str:
    """The table's content as one JSON object. An error that isn't finite is null."""
    rows = []
    for check in checks:
        error = check.error if math.isfinite(check.error) else None
        rows.append(asdict(check) | {"error": error, "ok": check.ok})
    report = {
        "ok": all(check.ok for check in checks),
        "setup": setup,
        "first_tensor": _first_tensor(checks),
        "checks": rows,
    }
    return json.dumps(report)


def _cells(check: Check) -> list[str]:
    status = "ok" if check.ok else "FAIL"
    error = f"{check.error:.2g}"
    limit = f"{check.limit:.2g}"
    return [check.name, check.measure, error, limit, status, check.tensor or ""]


def _verdict(checks: Sequence[Check]) -> str:
    failed = sum(not check.ok for check in checks)
    if not failed:
        return "All checks hold."
    verdict = f"{failed} check(s) failed."
    tensor = _first_tensor(checks)
    if tensor:
        verdict += f" The first tensor that differs is {tensor}."
    return verdict


def _first_tensor(checks: Sequence[Check]) -> str | None:
    """The tensor of the first failed check that names one."""
    return next((check.tensor for check in checks if not check.ok and check.tensor), None)
