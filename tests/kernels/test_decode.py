import pytest
import torch

from megarl.kernels.decode_triton import attend

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
CASES = [(12, 2, 32, [70, 1, 33, 0]), (3, 3, 24, [17]), (20, 1, 16, [1500, 2, 0, 40])]
if GPU:
    CASES += [(12, 2, 128, [30_000, *range(1, 600, 2)]), (9, 3, 64, [4000]), (32, 8, 128, [99] * 7)]


@pytest.mark.parametrize(("heads", "kv_heads", "size", "lengths"), CASES)
def test_against_float64(monkeypatch, heads, kv_heads, size, lengths):
    if not GPU and max(lengths) > 1000:  # more spans than the join takes at once
        monkeypatch.setattr("megarl.kernels.decode_triton._multiprocessors", lambda device: 20)
    torch.manual_seed(0)
    rows, needed = len(lengths), [-(-n // 16) for n in lengths]
    kv = torch.full((sum(needed) + 1, 16, kv_heads, 2 * size), torch.nan, dtype=DTYPE)
    queries = 2 * torch.randn(rows, heads + 4, size).to(DTYPE)
    pages, expected = torch.zeros(rows, max(needed), dtype=torch.int32), []
    for row, own in enumerate((torch.randperm(sum(needed)) + 1).split(needed)):
        tokens, pages[row, : len(own)] = torch.arange(lengths[row]), own
        held = torch.randn(len(tokens), kv_heads, 2 * size).to(DTYPE)
        kv[own[tokens // 16], tokens % 16] = held
        k, v = held.double().repeat_interleave(heads // kv_heads, 1).split(size, 2)
        shares = (0.3 * torch.einsum("hd,thd->ht", queries[row, :heads].double(), k)).softmax(1)
        expected.append(torch.einsum("ht,thd->hd", shares, v))

    out = torch.empty(rows, heads, size, dtype=DTYPE, device=DEVICE)
    queries, kv, pages = (x.to(DEVICE) for x in (queries, kv, pages))
    lengths = torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    attend(queries[:, :heads], kv.transpose(1, 2), pages, lengths, 0.3, out)
    tolerance = 2e-2 if GPU else 1e-5
    torch.testing.assert_close(out.cpu().double(), torch.stack(expected), atol=tolerance, rtol=0)
