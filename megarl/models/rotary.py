"""RoPE's cosines and sines, for the trainer and for the fused decoding step."""

import torch
from torch import Tensor

from megarl.models.spec import ModelSpec


class Rotary:
    """Gives RoPE's cosines and sines for each token's position."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        # In fp32, as the models were trained and as the engines compute them.
        size = int(spec.head_dim * spec.rotary_share)
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        frequencies = 1.0 / spec.rope.theta**exponents
        self._frequencies = (frequencies * torch.tensor(spec.rope.stretch(size))).to(device)
        self._amplitude = spec.rope.amplitude
        self._axes = torch.tensor(spec.tower.axes, device=device) if spec.tower else None

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """With images, each token may have three positions, which the frequencies share out."""
        by_frequency = positions[:, None] if positions.ndim == 1 else positions[:, self._axes]
        angles = by_frequency * self._frequencies
        return angles.cos() * self._amplitude, angles.sin() * self._amplitude
