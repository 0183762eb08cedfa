"""What `megarl verify` expects of an update, and how far from that the trainer may be."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarl.data.sample import Floats
from megarl.engines.expert_names import expert_tensor
from megarl.models.towers import Tower
from megarl.verify.plain import Expected
from megarl.verify.report import Check

# A limit is this many times the error that rounding causes in transformers itself.
ROUNDING_FACTOR = 3
# The plain model rounds only its matrices to FP8. The trainer rounds inputs and gradients too.
_FP8_GRADIENT_FACTOR = 2
MIN_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
_MIN_LOSS_SCALE = 1e-2  # an on-policy loss can be near 0, where a relative error means nothing


class _GradientError(NamedTuple):
    """Squared norms, which add up over several tensors."""

    error: float
    rounding: float  # the plain model's own error in the trainer's dtype
    exact: float  # of the gradient itself


class Oracle(NamedTuple):
    """The plain model's update, in float32 and in the trainer's dtype. Only rank 0 has it."""

    exact: Expected
    rounded: Expected  # with model.fp8, from matrices that are rounded to FP8
    sampled: Expected  # likewise with rollout.fp8, for the checks of the engine
    dtype: torch.dtype  # the trainer's
    trains_in_fp8: bool

    def gap_limit(self, exact: list[Floats], rounded: list[Floats]) -> float:
        return self._limit(float(np.abs(np.concatenate(exact) - np.concatenate(rounded)).mean()))

    def check_teacher_kl(self, kl: float) -> Check:
        return self._check_mean("teacher KL", kl, self.exact.teacher_kl, self.rounded.teacher_kl)

    def check_loss(self, loss: float) -> Check:
        return self._check_mean("loss", loss, self.exact.loss, self.rounded.loss)

    def check_gradient_norm(self, norm: float) -> Check:
        exact = self.exact.gradients
        rounded = self.rounded.gradients
        exact_norm = _total_norm(exact.values())
        rounding = _total_norm(rounded[name].float() - exact[name] for name in rounded)
        limit = self._gradient_limit(rounding / exact_norm)
        return Check("gradient norm", "relative", abs(norm / exact_norm - 1), limit)

    def check_each_gradient(
        self, gradients: Iterable[tuple[str, Tensor]], tower: Tower | None
    ) -> list[Check]:
        """One check a tensor, except that one matrix of all a layer's experts counts as one.

        An expert may have seen a token or two, too few to tell how much rounding should matter.
        """
        pools: dict[object, dict[str, _GradientError]] = defaultdict(dict)
        for name, gradient in gradients:
            if name not in self.exact.gradients:  # a buffer
                continue
            exact = self.exact.gradients[name].to(gradient.device)
            rounded = self.rounded.gradients[name]
            expert = expert_tensor(name)
            pool = (expert.layer, expert.matrices) if expert else name
            if tower and name in tower.tensors:  # a key's bias has no gradient of its own
                pool = name.rpartition(".")[0]
            pools[pool][name] = _GradientError(
                _square(gradient.to(exact) - exact),
                _square(rounded.to(exact) - exact),
                _square(exact),
            )

        checks = []
        for errors in pools.values():
            error, rounding, norm = np.sqrt(np.sum(list(errors.values()), axis=0)).tolist()
            norm = max(norm, 1e-30)
            worst = max(errors, key=errors.__getitem__)
            limit = self._gradient_limit(rounding / norm)
            checks.append(Check("each gradient", "relative", error / norm, limit, worst))
        return checks

    def _check_mean(self, name: str, value: float, exact: float, rounded: float) -> Check:
        scale = max(abs(exact), _MIN_LOSS_SCALE)
        limit = self._limit(abs(rounded - exact) / scale)
        return Check(name, "relative", abs(value - exact) / scale, limit)

    def _gradient_limit(self, rounding_error: float) -> float:
        factor = _FP8_GRADIENT_FACTOR if self.trains_in_fp8 else 1
        return self._limit(factor * rounding_error)

    def _limit(self, rounding_error: float) -> float:
        return max(ROUNDING_FACTOR * rounding_error, MIN_LIMITS[self.dtype])


def _square(tensor: Tensor) -> float:
    return float(tensor.norm()) ** 2


def _total_norm(tensors: Iterable[Tensor]) -> float:
    return sum(float(tensor.double().square().sum()) for tensor in tensors) ** 0.5
