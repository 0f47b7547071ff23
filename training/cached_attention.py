"""One new token's attention over a cache, as a Triton kernel. GPU only.

The cache's length is read from a tensor, so a single CUDA graph serves every position without reading unused keys.
"""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _kernel(queries, keys, values, out, position, length: tl.constexpr, group: tl.constexpr, size: tl.constexpr):
    """One key head of one chat against its `group` query heads, padded to the 16 rows that `tl.dot` needs."""
    head, used = tl.program_id(0).to(tl.int64), tl.load(position).to(tl.int32) + 1
    row, column, tile = tl.arange(0, 16)[:, None], tl.arange(0, size)[None, :], tl.arange(0, 32)
    query_at = (head * group + row) * size + column
    query = tl.load(queries + query_at, row < group, 0.0)
    top, total, mixed = tl.full([16], -1e30, tl.float32), tl.zeros([16], tl.float32), tl.zeros([16, size], tl.float32)
    for start in range(0, used, 32):
        live = start + tile < used
        key_at = (head * length + start + tile[:, None]) * size + column
        scores = tl.dot(query, tl.trans(tl.load(keys + key_at, live[:, None], 0.0))) * size**-0.5
        scores = tl.where(live[None, :], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, keep = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = mixed * keep[:, None] + tl.dot(shares.to(tl.bfloat16), tl.load(values + key_at, live[:, None], 0.0))
        total, top = total * keep + tl.sum(shares, 1), new_top
    tl.store(out + query_at, (mixed / total[:, None]).to(tl.bfloat16), row < group)


def attend_cached(queries: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    batch, kv_heads, length, size = keys.shape
    queries = queries.contiguous()
    out = torch.empty_like(queries)
    group = queries.shape[1] // kv_heads
    _kernel[(batch * kv_heads,)](queries, keys, values, out, position, length, group, size, num_warps=2)
    return out
