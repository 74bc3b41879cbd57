"""The PyTorch peer. Reads one workload per stdin line, and prints its tokens per second.

The decode input is random tokens, so its time excludes sampling.
"""

import json
import sys
import time
from typing import Any

import torch
from preallocated_cache import create_cache
from transformers import AutoModelForCausalLM


def create_random_ids(model: Any, rows: int, tokens: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (rows, tokens))


@torch.inference_mode()
def measure_decode(model: Any, work: dict[str, int]) -> float:
    prompt = create_random_ids(model, 1, work["promptTokens"])
    prefilled = model(prompt, use_cache=True, logits_to_keep=1).cache
    prefilled.batch_repeat_interleave(work["samples"])
    layers = [(layer.keys, layer.values) for layer in prefilled.layers]
    cache = create_cache(layers, work["newTokens"])
    ids = create_random_ids(model, work["samples"], work["newTokens"])
    start = time.perf_counter()
    for step in ids.split(1, dim=1):
        model(step, cache=cache, use_cache=True)
    return ids.numel() / (time.perf_counter() - start)


@torch.inference_mode()
def measure_prefill(model: Any, work: dict[str, int]) -> float:
    ids = create_random_ids(model, 1, work["promptTokens"])
    start = time.perf_counter()
    model(ids, use_cache=True, logits_to_keep=1)
    return ids.numel() / (time.perf_counter() - start)


def measure_train(model: Any, work: dict[str, int]) -> float:
    ids = create_random_ids(model, work["sequences"], work["tokens"])
    start = time.perf_counter()
    model(ids, labels=ids, use_cache=False).loss.backward()
    seconds = time.perf_counter() - start
    model.zero_grad()
    return ids.numel() / seconds


def serve_requests(directory: str, threads: int) -> None:
    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16)
    workloads = {
        "decode": measure_decode,
        "prefill": measure_prefill,
        "train": measure_train,
    }
    for line in sys.stdin:
        work = json.loads(line)
        model.set_attn_implementation(work["attention"])
        print(workloads[work["kind"]](model, work), flush=True)


if __name__ == "__main__":
    serve_requests(sys.argv[1], int(sys.argv[2]))
