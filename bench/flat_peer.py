"""The reference step in tuned PyTorch and Triton, on Qwen3-1.7B's shape with random weights.

It uses compiled layers, CUDA graphs, Triton paged decode over shared pages, cuDNN attention and a
chunked loss. In the peer's favour, it has no prefill, scheduler or weight synchronization, no pass
for old log-probabilities, and bfloat16 optimizer state. It prints one JSON object.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from flat_attention import PAGE_SIZE, attend, choose_config, write_cache
from flat_model import (
    BF16,
    HEAD_DIM,
    KV_HEAD_COUNT,
    LAYER_COUNT,
    VOCAB_SIZE,
    Model,
    compute_loss,
    decode_layer,
    sample_tokens,
    start_decode,
    train_layer,
)
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

PROMPT_COUNT, THOUGHT_COUNT, STATE_COUNT = 16, 4, 4
PROMPT_LENGTH, THOUGHT_LENGTH, STATE_LENGTH, CONTINUATION_LENGTH = 256, 768, 96, 512
KV_WIDTH = 2 * KV_HEAD_COUNT * HEAD_DIM


@dataclass
class Phase:
    """One decode batch. Siblings share their ancestors' pages."""

    page_table: Tensor
    start_lengths: Tensor
    step_count: int


def create_phase(rows: list[list[int]], step_count: int) -> Phase:
    width = max(map(len, rows))
    page_table = [pages + [0] * (width - len(pages)) for pages in rows]
    lengths = [len(pages) * PAGE_SIZE - step_count for pages in rows]
    create_tensor = partial(torch.tensor, dtype=torch.int32)
    return Phase(create_tensor(page_table), create_tensor(lengths), step_count)


def create_phases() -> tuple[int, dict[str, Phase]]:
    """Returns the page count and the phases."""
    page_ids = itertools.count()

    def extend_paths(
        parents: list[list[int]], child_count: int, length: int
    ) -> list[list[int]]:
        return [
            parent + list(itertools.islice(page_ids, length // PAGE_SIZE))
            for parent in parents
            for _ in range(child_count)
        ]

    prompts = extend_paths([[]], PROMPT_COUNT, PROMPT_LENGTH)
    thoughts = extend_paths(prompts, THOUGHT_COUNT, THOUGHT_LENGTH)
    states = extend_paths(thoughts, STATE_COUNT, STATE_LENGTH)
    group_size = THOUGHT_COUNT * STATE_COUNT
    continuations = []
    for index, prompt in enumerate(prompts):
        continuations += extend_paths(
            [prompt], group_size, STATE_LENGTH + CONTINUATION_LENGTH
        )
        group_states = states[index * group_size : (index + 1) * group_size]
        continuations += extend_paths(group_states, 1, CONTINUATION_LENGTH)
    return next(page_ids), {
        "thoughts": create_phase(thoughts, THOUGHT_LENGTH),
        "states": create_phase(states, STATE_LENGTH),
        "continuations": create_phase(continuations, CONTINUATION_LENGTH),
    }


def measure_seconds(work: Callable[[], object], repeat_count: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeat_count):
        work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def measure_decode(
    model: Model, caches: list[Tensor], phase: Phase, step_count: int
) -> dict[str, float]:
    """Times `step_count` graph replays, with the fastest attention setting for this batch."""
    page_table, lengths = phase.page_table, phase.start_lengths.clone()
    tokens = torch.zeros(len(lengths), dtype=torch.long)
    mean_lengths = lengths + phase.step_count // 2
    config, attention_seconds = choose_config(caches[0], page_table, mean_lengths)

    def run_step() -> None:
        pages = page_table.gather(1, (lengths // PAGE_SIZE).long()[:, None])[:, 0]
        slots = pages * PAGE_SIZE + lengths % PAGE_SIZE
        lengths.add_(1)
        hidden, qkv, cos, sin = start_decode(
            tokens, lengths, model.embedding, model.layers[0], model.frequencies
        )
        next_layers = [*model.layers[1:], None]
        for layer, next_layer, cache in zip(
            model.layers, next_layers, caches, strict=True
        ):
            write_cache(qkv, cache, slots)
            attended = attend(qkv, cache, page_table, lengths, config)
            hidden, qkv = decode_layer(hidden, attended, layer, next_layer, cos, sin)
        tokens.copy_(sample_tokens(hidden, model.final_norm, model.embedding)[0])

    run_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_step()
    lengths.copy_(phase.start_lengths)
    attention_bytes = int(mean_lengths.sum()) * KV_WIDTH * BF16.itemsize
    return {
        "rows": len(lengths),
        "seconds": measure_seconds(graph.replay, step_count),
        # Counts a shared page once for each row that reads it, as published rates do.
        "attention_bytes_per_second": attention_bytes / attention_seconds,
    }


def run_micro_batch(model: Model, layer_count: int = LAYER_COUNT) -> None:
    """One prompt's 16 paths. Each thought and each state is in the loss once."""
    sequence_count = THOUGHT_COUNT * STATE_COUNT
    length = PROMPT_LENGTH + THOUGHT_LENGTH + STATE_LENGTH
    target_count = THOUGHT_COUNT * THOUGHT_LENGTH + sequence_count * STATE_LENGTH
    angles = (torch.arange(length)[:, None] * model.frequencies)[:, None]
    cos, sin = angles.cos(), angles.sin()
    tokens = torch.randint(VOCAB_SIZE, (sequence_count, length))
    hidden = functional.embedding(tokens, model.embedding)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for layer in model.layers[:layer_count]:
            hidden = train_layer(hidden, layer, cos, sin)
    trained = hidden.flatten(0, 1)[:target_count]
    leaf = trained.detach().requires_grad_()
    targets = torch.randint(VOCAB_SIZE, (target_count,))
    compute_loss(leaf, model.final_norm, model.embedding, targets).backward()
    trained.backward(leaf.grad)


def measure_update(model: Model) -> float:
    optimizer = torch.optim.AdamW(model.parameters, lr=1e-6, fused=True)
    run_micro_batch(model)
    optimizer.step()
    seconds = measure_seconds(partial(run_micro_batch, model), PROMPT_COUNT)
    return seconds + measure_seconds(optimizer.step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile-only", action="store_true", help="fill the compiler's cache"
    )
    is_compile_only = parser.parse_args().compile_only
    torch.set_default_device("cuda")
    torch._dynamo.config.recompile_limit = 64

    model = Model()
    page_count, phases = create_phases()
    cache = torch.randn(page_count * PAGE_SIZE, KV_WIDTH, dtype=BF16)
    caches = [cache if is_compile_only else cache.clone() for _ in range(LAYER_COUNT)]
    decode = {
        name: measure_decode(
            model, caches, phase, 1 if is_compile_only else phase.step_count
        )
        for name, phase in phases.items()
    }
    del cache, caches
    torch.cuda.empty_cache()

    for parameter in model.parameters:
        parameter.requires_grad_()
    if is_compile_only:
        run_micro_batch(model, layer_count=2)
        return
    rollout_seconds = sum(result["seconds"] for result in decode.values())
    update_seconds = measure_update(model)
    report = {
        "device_name": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "decode": decode,
        "rollout_seconds": rollout_seconds,
        "update_seconds": update_seconds,
        "seconds": rollout_seconds + update_seconds,
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
