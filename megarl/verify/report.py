"""The results of `megarl verify`, as a table or as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    measure: str
    error: float
    limit: float
    tensor: str | None = None  # the first that differs, or else the one nearest its limit

    @property
    def ok(self) -> bool:
        return self.error <= self.limit  # false for NaN


def first_failure_or_worst(checks: Sequence[Check]) -> Check:
    failed = (check for check in checks if not check.ok)
    return next(failed, None) or max(checks, key=lambda check: check.error / check.limit)


def as_table(setup: str, checks: Sequence[Check]) -> str:
    rows = [("check", "measure", "error", "limit", "", "")]
    rows += [
        (
            c.name,
            c.measure,
            f"{c.error:.2g}",
            f"{c.limit:.2g}",
            "ok" if c.ok else "FAIL",
            c.tensor or "",
        )
        for c in checks
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    verdict = "All checks hold."
    if failed := [check for check in checks if not check.ok]:
        verdict = f"{len(failed)} check(s) failed."
        if tensor := _first_tensor(checks):
            verdict += f" The first tensor that differs is {tensor}."
    return "\n".join([setup, "", *lines, "", verdict])


def as_json(setup: str, checks: Sequence[Check]) -> str:
    rows = [
        vars(c) | {"error": c.error if math.isfinite(c.error) else None, "ok": c.ok} for c in checks
    ]
    ok = all(check.ok for check in checks)
    return json.dumps(
        {"ok": ok, "setup": setup, "first_tensor": _first_tensor(checks), "checks": rows}
    )


def _first_tensor(checks: Sequence[Check]) -> str | None:
    return next((check.tensor for check in checks if not check.ok and check.tensor), None)
