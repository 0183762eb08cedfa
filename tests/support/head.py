"""The head against float64 with full logits."""

import torch

from megarl.kernels.head import Head
from megarl.kernels.head_torch import Factors


def make_inputs(rows, width, vocab, dtype=torch.float32, device="cpu", scale=2.0):
    random = torch.Generator(device).manual_seed(rows + vocab)

    def normal(*shape):
        return torch.randn(shape, generator=random, device=device)

    hidden, weight = normal(rows, width), normal(vocab, width) * scale / width**0.5
    targets = torch.randint(vocab, (rows,), generator=random, device=device, dtype=torch.int32)
    targets[:1], targets[-1:] = 0, vocab - 1
    noise = normal(4, rows)
    noise[1, ::2] = 0  # rows without an entropy term take a shorter way through the kernel
    return hidden.to(dtype), weight.to(dtype), targets, noise


def exact(hidden, weight, targets, noise, temperature, estimator, teacher=None):
    """Scores, the reference to use, and both gradients. `teacher`: factors and a temperature."""
    near = Factors(hidden + hidden.roll(1, 1) / 4, weight + weight.roll(1, 0) / 4)
    other, divisor = teacher or (near, temperature)
    hidden, weight = (x.double().requires_grad_() for x in (hidden, weight))
    everything = (hidden @ weight.T / temperature).log_softmax(-1)
    logprobs = everything.gather(1, targets.long()[:, None])[:, 0]
    if estimator in ("exact", "forward_kl"):
        frozen = (other.hidden.double() @ other.weight.double().T / divisor).log_softmax(-1)
        first, second = (everything, frozen) if estimator == "exact" else (frozen, everything)
        reference, kl = other, (first.exp() * (first - second)).sum(-1)
    else:
        reference = (logprobs.detach() + noise[3]).float()
        d = logprobs - reference
        kl = {"k1": d, "k2": d * d / 2, "k3": ((-d).exp() + d - 1).clamp(max=10)}[estimator]
    scores = torch.stack([logprobs, -(everything.exp() * everything).sum(-1), kl])
    (scores * noise[:3]).sum().backward()
    return scores.detach(), reference, hidden.grad, weight.grad


def check_teacher(inputs, width, *errors, scale=2.0, **options):
    """With a teacher of this width, which has a temperature of its own."""
    hidden, weight, *_ = inputs
    own = make_inputs(len(hidden), width, len(weight), hidden.dtype, hidden.device, scale)
    check_head(
        inputs, *errors, teacher=(Factors(*own[:2]), 0.9), reference_temperature=0.9, **options
    )


def check_head(
    inputs, value_error, gradient_error, temperature=0.6, estimator="k3", teacher=None, **options
):
    hidden, weight, targets, noise = inputs
    scores, reference, hidden_grad, weight_grad = exact(*inputs, temperature, estimator, teacher)
    head, seen = Head(weight, temperature, estimator, **options), torch.zeros_like(scores)

    def loss(chunk, rows):
        seen[:, rows] = torch.stack(chunk).detach().double()
        return (torch.stack(chunk) * noise[:3, rows]).sum()

    start = torch.full(weight.shape, 2.0**-20, device=weight.device)
    total = start.clone()
    ours = head.backward(hidden, targets, loss, total, reference)
    # The KL estimates magnify an error in the log-prob, by up to 11 before the clamp.
    for got in (torch.stack(head.score(hidden, targets, reference)).double(), seen):
        torch.testing.assert_close(got[:2], scores[:2], atol=value_error, rtol=0)
        torch.testing.assert_close(got[2], scores[2], atol=11 * value_error, rtol=0)
    assert (ours - hidden_grad).norm() <= gradient_error * hidden_grad.norm()
    assert (total - start - weight_grad).norm() <= gradient_error * weight_grad.norm()
