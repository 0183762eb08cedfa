import math

import pytest
import torch

from megarl.kernels import sampling_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def draw(logits, temperature, seeds, positions):
    rows = len(logits)
    tokens, logprobs = torch.empty(rows, dtype=torch.int64), torch.empty(rows)
    inputs = [logits, torch.full((rows,), temperature), seeds, positions, tokens, logprobs]
    sampling_triton.draw(*(inputs := [x.to(DEVICE) for x in inputs]))
    return inputs[4].cpu(), inputs[5].cpu()


@pytest.mark.parametrize("temperature", [0.0, 0.6])
@pytest.mark.parametrize("vocab", [1, 2048, 5001])
def test_logprobs_match_float64(temperature, vocab):
    logits = 3 * torch.randn(6, vocab + 9, generator=torch.Generator().manual_seed(0))[:, :vocab]
    logits[0, : vocab - 1] = -math.inf  # as top-k leaves them
    tokens, logprobs = draw(logits, temperature, torch.arange(6), torch.arange(6))
    expected = (logits.double() / (temperature or 1)).log_softmax(1).gather(1, tokens[:, None])
    torch.testing.assert_close(logprobs, expected[:, 0].float(), atol=1e-5, rtol=0)
    assert tokens[0] == vocab - 1
    assert temperature or tokens.equal(logits.argmax(1))


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.slow
def test_draws_follow_the_distribution(monkeypatch, varied):
    """Blocks of four: one of even tokens, one with a single likely token, and a short one."""
    monkeypatch.setattr(sampling_triton, "_BLOCK", 4)
    shares = torch.tensor([0.1, 0.1, 0.1, 0.1, 0.0, 0.3, 0.001, 0.019, 0.07, 0.21])
    count = 400_000 if DEVICE == "cuda" else 300
    changing, fixed = torch.arange(count), torch.full((count,), 5)
    noise = (changing << 40, fixed) if varied == "seed" else (fixed, changing)
    tokens, _ = draw((shares.log() / 2).repeat(count, 1), 0.5, *noise)
    expected = count * shares
    assert ((tokens.bincount(minlength=10) - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_draw_does_not_depend_on_the_batch():
    logits = torch.randn(5, 3000, generator=torch.Generator().manual_seed(0))
    arguments = logits, torch.arange(5), torch.arange(5) + 9
    forward = draw(arguments[0], 1.0, *arguments[1:])[0]
    flipped = [x.flip(0)[:3] for x in arguments]
    assert draw(flipped[0], 1.0, *flipped[1:])[0].equal(forward.flip(0)[:3])
