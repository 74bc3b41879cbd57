"""Paged decode attention in Triton, for flat_peer.py. A cache row holds keys, then values."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from flat_model import BF16, HEAD_COUNT, HEAD_DIM, KV_HEAD_COUNT
from torch import Tensor
from torch.nn import functional

PAGE_SIZE = 16


class Config(NamedTuple):
    block_size: int
    warp_count: int
    stage_count: int


CONFIGS = [Config(64, 4, 3), Config(128, 4, 3), Config(64, 4, 2), Config(32, 2, 4)]


@triton.jit  # type: ignore[untyped-decorator]
def write_cache_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    QUERY_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, KV_WIDTH)
    values = tl.load(qkv + row * (QUERY_WIDTH + KV_WIDTH) + QUERY_WIDTH + columns)
    tl.store(cache + tl.load(slots + row).to(tl.int64) * KV_WIDTH + columns, values)


@triton.jit  # type: ignore[untyped-decorator]
def attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    lengths: tl.tensor,
    output: tl.tensor,
    TABLE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0), tl.program_id(1)
    # A tensor-core tile has 16 rows, of which the group's query heads use the first.
    tile_rows, columns = tl.arange(0, 16), tl.arange(0, DIM)
    is_head = (tile_rows < HEADS // KV_HEADS)[:, None]
    query_heads = kv_head * (HEADS // KV_HEADS) + tile_rows
    offsets = query_heads[:, None] * DIM + columns[None, :]
    queries = tl.load(
        qkv + row * (HEADS + 2 * KV_HEADS) * DIM + offsets, mask=is_head, other=0.0
    )
    length = tl.load(lengths + row)
    maximum = tl.full([16], -1e30, tl.float32)
    total = tl.zeros([16], tl.float32)
    weighted = tl.zeros([16, DIM], tl.float32)
    for start in range(0, length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        is_valid = positions < length
        pages = tl.load(
            page_table + row * TABLE_STRIDE + positions // PAGE, mask=is_valid, other=0
        )
        slots = pages.to(tl.int64) * PAGE + positions % PAGE
        slot_pointers = cache + slots[:, None] * (2 * KV_HEADS * DIM)
        keys = slot_pointers + kv_head * DIM + columns[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys))) * (DIM**-0.5)
        scores = tl.where(is_valid[None, :], scores, -1e30)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp(scores - new_maximum[:, None])
        factor = tl.exp(maximum - new_maximum)
        total = total * factor + tl.sum(weights, 1)
        values = tl.load(keys + KV_HEADS * DIM)
        weighted = weighted * factor[:, None] + tl.dot(weights.to(tl.bfloat16), values)
        maximum = new_maximum
    tl.store(
        output + row * HEADS * DIM + offsets, weighted / total[:, None], mask=is_head
    )


def write_cache(qkv: Tensor, cache: Tensor, slots: Tensor) -> None:
    write_cache_kernel[(len(slots),)](
        qkv, cache, slots, HEAD_COUNT * HEAD_DIM, cache.shape[1]
    )


def attend(
    qkv: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, config: Config
) -> Tensor:
    output = torch.empty(len(lengths), HEAD_COUNT, HEAD_DIM, dtype=BF16)
    attention_kernel[len(lengths), KV_HEAD_COUNT](
        *(qkv, cache, page_table, lengths, output, page_table.stride(0)),
        *(HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM, PAGE_SIZE, config.block_size),
        num_warps=config.warp_count,
        num_stages=config.stage_count,
    )
    return output


def choose_config(
    cache: Tensor, page_table: Tensor, lengths: Tensor
) -> tuple[Config, float]:
    """Returns the fastest setting, checked against PyTorch, and its seconds per call."""
    qkv = torch.randn(
        len(lengths), HEAD_COUNT + 2 * KV_HEAD_COUNT, HEAD_DIM, dtype=BF16
    )
    run = partial(attend, qkv, cache, page_table, lengths)
    milliseconds, config = min(
        (triton.testing.do_bench(partial(run, config), warmup=2, rep=10), config)
        for config in CONFIGS
    )
    pages = cache.view(-1, PAGE_SIZE, 2, KV_HEAD_COUNT, HEAD_DIM)[page_table[-1].long()]
    key_values = pages.flatten(0, 1)[: lengths[-1]].float().permute(1, 2, 0, 3)
    queries = qkv[None, -1, :HEAD_COUNT, None].float()
    expected = functional.scaled_dot_product_attention(
        queries, key_values[:1], key_values[1:], enable_gqa=True
    )
    torch.testing.assert_close(
        run(config)[-1].float(), expected[0, :, 0], atol=2e-2, rtol=0
    )
    return config, milliseconds / 1000
