"""Rotary position embeddings: what config.json asks for, and the frequencies that follow."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.errors import InputError

_COMMON = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
# What each kind of RoPE takes beside those.
_FIELDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "yarn": {"factor", _ORIGINAL, "beta_fast", "beta_slow", "truncate", "finetuned"}
    | {"attention_factor", "mscale", "mscale_all_dim"},
    "longrope": {"factor", "short_factor", "long_factor", "attention_factor"},
}


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    """What YaRN multiplies cos and sin by, unless the config says otherwise."""
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def rotary_share(config: dict[str, Any]) -> float | None:
    """config.json's `partial_rotary_factor`, wherever it stands."""
    for source in (config.get("rope_scaling"), config.get("rope_parameters"), config):
        if source and source.get("partial_rotary_factor") is not None:
            return float(source["partial_rotary_factor"])
    return None


@dataclass(frozen=True)
class Rope:
    """A model's RoPE settings. They need no torch, so that `megarl plan` can read them."""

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
        kind, given = _checked_settings(config)
        # A rope_scaling added by hand to a newer file must not lose that file's theta.
        newer = config.get("rope_parameters") or {}
        theta = float(
            given.get("rope_theta")
            or config.get("rope_theta")
            or newer.get("rope_theta")
            or usual_theta
        )
        if kind == "default":
            return cls(kind, theta, trained_positions)
        original = int(config.get(_ORIGINAL) or given.get(_ORIGINAL, trained_positions))
        if kind == "longrope":
            settings = _longrope_settings(given, original, trained_positions)
            return cls(kind, theta, trained_positions, settings)
        factor = float(given["factor"])
        if kind == "linear":
            return cls(kind, theta, int(trained_positions * factor), {"factor": factor})
        scaling = {"factor": factor, _ORIGINAL: original}
        if kind == "llama3":
            scaling |= {key: float(given[key]) for key in ("low_freq_factor", "high_freq_factor")}
            return cls(kind, theta, trained_positions, scaling)
        return cls(kind, theta, int(original * factor), scaling | _yarn_settings(given, factor))

    def is_long(self, max_tokens: int) -> bool:
        """Whether a run with sequences of up to `max_tokens` takes LongRoPE's long factors."""
        return self.kind == "longrope" and max_tokens > self.scaling[_ORIGINAL]

    def up_to(self, max_tokens: int) -> "Rope":
        """The RoPE of such a run. As in vLLM, its short sequences take the long factors too.

        transformers would choose by each batch's length, and so change them within a response.
        """
        if not self.is_long(max_tokens):
            return self
        return replace(self, scaling=self.scaling | {"short_factor": self.scaling["long_factor"]})

    @property
    def amplitude(self) -> float:
        """What cos and sin are multiplied by."""
        return self.scaling.get("attention_factor", 1.0)

    def parameters(self) -> dict[str, Any]:
        """As a config.json's `rope_parameters`."""
        return {"rope_type": self.kind, "rope_theta": self.theta, **self.scaling}

    def stretch(self, head_dim: int) -> list[float]:
        """For each pair of channels, what scaling multiplies its frequency by."""
        if self.kind == "longrope":  # `up_to` has chosen the factors
            return [1 / factor for factor in self.scaling["short_factor"]]
        factor = self.scaling.get("factor", 1.0)
        multipliers = []
        for pair in range(head_dim // 2):
            kept = min(max(self._kept(pair, head_dim), 0), 1)
            multipliers.append(kept + (1 - kept) / factor)
        return multipliers

    def _kept(self, pair: int, head_dim: int) -> float:
        """1 or more where a pair keeps its frequency, 0 or less where it is slowed in full."""
        scaling = self.scaling
        if self.kind == "llama3":
            turns = scaling[_ORIGINAL] * self.theta ** (-2 * pair / head_dim) / math.tau
            low = scaling["low_freq_factor"]
            return (turns - low) / (scaling["high_freq_factor"] - low)
        if self.kind == "yarn":
            first = self._pair_that_turns(scaling["beta_fast"], head_dim)
            last = self._pair_that_turns(scaling["beta_slow"], head_dim)
            if scaling["truncate"]:
                first = math.floor(first)
                last = math.ceil(last)
            first = max(first, 0)
            last = min(last, head_dim - 1)
            return 1 - (pair - first) / (last - first or 1e-3)
        return 0.0

    def _pair_that_turns(self, turns: float, head_dim: int) -> float:
        """The pair of channels that turns so many times over the original length."""
        return head_dim / 2 * math.log(self.scaling[_ORIGINAL] / (math.tau * turns), self.theta)


def _checked_settings(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The kind of RoPE in a config.json, and its settings. Refuses what isn't implemented."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = {key: value for key, value in (config.get(name) or {}).items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in _FIELDS:
        raise InputError(f"{name} of type {kind} is not implemented ({', '.join(_FIELDS)} are).")
    unknown = sorted(given.keys() - _COMMON - _FIELDS[kind] - {_ORIGINAL})
    if unknown:
        raise InputError(f"{name}.{unknown[0]} is not implemented for RoPE of type {kind}.")
    return kind, given


def _yarn_settings(given: dict[str, Any], factor: float) -> dict[str, Any]:
    """YaRN's own settings, with their defaults filled in."""
    amplitude = yarn_amplitude(factor)
    if given.get("mscale") and given.get("mscale_all_dim"):
        amplitude = yarn_amplitude(factor, given["mscale"])
        amplitude /= yarn_amplitude(factor, given["mscale_all_dim"])
    return {
        "beta_fast": given.get("beta_fast", 32),
        "beta_slow": given.get("beta_slow", 1),
        "truncate": given.get("truncate", True),
        "attention_factor": float(given.get("attention_factor", amplitude)),
    }


def _longrope_settings(given: dict[str, Any], original: int, extended: int) -> dict[str, Any]:
    """LongRoPE's own settings, with their defaults filled in."""
    factor = float(given.get("factor", extended / original))
    amplitude = math.sqrt(1 + math.log(max(factor, 1.0), original))
    return {
        "factor": factor,
        _ORIGINAL: original,
        "short_factor": [float(each) for each in given["short_factor"]],
        "long_factor": [float(each) for each in given["long_factor"]],
        "attention_factor": float(given.get("attention_factor", amplitude)),
    }
