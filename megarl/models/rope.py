"""Rotary position embeddings: what config.json asks for, and the frequencies that follow."""

import math
from dataclasses import dataclass, field
from typing import Any

from megarl.errors import InputError

_COMMON = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
_FIELDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "yarn": {"factor", _ORIGINAL, "beta_fast", "beta_slow", "truncate", "finetuned"}
    | {"attention_factor", "mscale", "mscale_all_dim"},
}


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def rotary_share(config: dict[str, Any]) -> float | None:
    """config.json's `partial_rotary_factor`, wherever it stands."""
    for source in (config.get("rope_scaling"), config.get("rope_parameters"), config):
        if source and source.get("partial_rotary_factor") is not None:
            return float(source["partial_rotary_factor"])
    return None


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    max_positions: int
    # In transformers' names, none left out.
    scaling: dict[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def from_config(
        cls, config: dict[str, Any], trained_positions: int, usual_theta: float
    ) -> "Rope":
        """Reads `rope_theta` with `rope_scaling`, or the newer `rope_parameters`."""
        name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        given = {k: v for k, v in (config.get(name) or {}).items() if v is not None}
        kind = given.get("rope_type", given.get("type", "default"))
        if kind not in _FIELDS:
            raise InputError(
                f"{name} of type {kind} is not implemented ({', '.join(_FIELDS)} are)."
            )
        if unknown := sorted(given.keys() - _COMMON - _FIELDS[kind] - {_ORIGINAL}):
            raise InputError(f"{name}.{unknown[0]} is not implemented for RoPE of type {kind}.")
        # A rope_scaling added by hand to a newer file must not lose that file's theta.
        sources = (given, config, config.get("rope_parameters") or {})
        theta = float(next((s["rope_theta"] for s in sources if s.get("rope_theta")), usual_theta))
        if kind == "default":
            return cls(kind, theta, trained_positions)
        factor = float(given["factor"])
        if kind == "linear":
            return cls(kind, theta, int(trained_positions * factor), {"factor": factor})
        original = int(config.get(_ORIGINAL) or given.get(_ORIGINAL, trained_positions))
        scaling = {"factor": factor, _ORIGINAL: original}
        if kind == "llama3":
            scaling |= {key: float(given[key]) for key in ("low_freq_factor", "high_freq_factor")}
            return cls(kind, theta, trained_positions, scaling)
        amplitude = yarn_amplitude(factor)
        if given.get("mscale") and given.get("mscale_all_dim"):
            amplitude = yarn_amplitude(factor, given["mscale"])
            amplitude /= yarn_amplitude(factor, given["mscale_all_dim"])
        scaling |= {
            "beta_fast": given.get("beta_fast", 32),
            "beta_slow": given.get("beta_slow", 1),
            "truncate": given.get("truncate", True),
            "attention_factor": float(given.get("attention_factor", amplitude)),
        }
        return cls(kind, theta, int(original * factor), scaling)

    @property
    def amplitude(self) -> float:
        """Multiplies cos and sin."""
        return self.scaling.get("attention_factor", 1.0)

    def stretch(self, head_dim: int) -> list[float]:
        """For each pair of channels, what scaling multiplies its frequency by."""
        return [
            kept + (1 - kept) / self.scaling.get("factor", 1.0)
            for kept in (min(max(self._kept(i, head_dim), 0), 1) for i in range(head_dim // 2))
        ]

    def _kept(self, pair: int, head_dim: int) -> float:
        """1 or more where a pair keeps its frequency, 0 or less where it is slowed in full."""
        s = self.scaling
        if self.kind == "llama3":
            turns = s[_ORIGINAL] * self.theta ** (-2 * pair / head_dim) / math.tau
            return (turns - s["low_freq_factor"]) / (s["high_freq_factor"] - s["low_freq_factor"])
        if self.kind == "yarn":
            first, last = (
                head_dim / 2 * math.log(s[_ORIGINAL] / (math.tau * s[turns]), self.theta)
                for turns in ("beta_fast", "beta_slow")
            )
            if s["truncate"]:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            return 1 - (pair - first) / (last - first or 1e-3)
        return 0.0
