"""The correction that gives FlashAttention sinks. A CPU stands in with its own flash kernels."""

import torch

from megarl.config.schema import Model
from megarl.models.backend import choose_backend


def on_cpu(monkeypatch):
    """Packed kernels for a pack of one sequence."""
    aten = torch.ops.aten

    def batched(*tensors):
        return [x.transpose(0, 1)[None] for x in tensors]

    def forward(q, k, v, **_):
        output, sums = aten._scaled_dot_product_flash_attention_for_cpu(
            *batched(q, k, v), 0.0, True
        )
        return output[0].transpose(0, 1), sums[0], None, None, None

    def backward(grad, q, k, v, output, sums, **_):
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = kernel(*batched(grad, q, k, v, output), sums[None], 0.0, True)
        return [x[0].transpose(0, 1) for x in gradients]

    monkeypatch.setattr(aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(aten, "_flash_attention_backward", backward)


def test_the_output_and_all_gradients_are_those_of_a_softmax_with_one_more_logit(
    world, monkeypatch
):
    choose_backend(Model(path=""), world.device)
    from megarl.models.sinks import FlashWithSinks

    on_cpu(monkeypatch)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(9, 4, 8)] * 3 + [(4, 1)]]
    output = FlashWithSinks.apply(*inputs, {})

    q, k, v, sinks = (x.double() for x in inputs)
    weights = (torch.einsum("qhd,khd->hqk", q, k) / 8**0.5).exp().tril()
    weights = weights / (weights.sum(2) + sinks.exp())[..., None]
    expected = torch.einsum("hqk,khd->qhd", weights, v).float()
    upstream = torch.randn_like(output)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (output, expected))
    )
