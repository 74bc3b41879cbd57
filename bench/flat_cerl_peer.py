"""CERL's reference step without prefix sharing, in transformers. Each stdin line starts a step; the
response is sampled tokens per second.

Arguments: the model's directory, the thread count, and the sizes as JSON. A fork copies the KV
cache, which is then written in place. An erasure prefills only the state, both paths decode in one
batch, and the sampler's log-probabilities are reused. The think tags are omitted.
"""

import json
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from preallocated_cache import create_cache
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

EPSILON = 0.2
LEARNING_RATE = 1e-6
MAX_GRADIENT_NORM = 1.0
DEVIATION_FLOOR = 1e-4


@dataclass
class Batch:
    """The decode state: each layer's keys and values, and the next token's logits."""

    layers: list[tuple[Tensor, Tensor]]  # [rows, heads, tokens, head dim]
    logits: Tensor  # [rows, vocabulary]
    mask: Tensor | None = None  # [rows, tokens]; 0 on padding

    def fork(self, count: int) -> "Batch":
        layers = [
            (keys.repeat_interleave(count, 0), values.repeat_interleave(count, 0))
            for keys, values in self.layers
        ]
        return Batch(layers, self.logits.repeat_interleave(count, 0))


@dataclass
class Samples:
    ids: Tensor  # [rows, tokens]
    logprobs: Tensor


def create_batch(output: Any) -> Batch:
    layers = [(layer.keys, layer.values) for layer in output.cache.layers]
    return Batch(layers, output.logits[:, -1])


def concatenate_batches(long: Batch, short: Batch) -> Batch:
    """One batch, with the shorter rows padded on the left."""
    tokens = long.layers[0][0].shape[2]
    padding = tokens - short.layers[0][0].shape[2]

    def join(first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, torch.nn.functional.pad(second, (0, 0, padding, 0))])

    layers = [
        (join(first[0], second[0]), join(first[1], second[1]))
        for first, second in zip(long.layers, short.layers, strict=True)
    ]
    mask = torch.ones(len(long.logits) + len(short.logits), tokens, dtype=torch.long)
    mask[len(long.logits) :, :padding] = 0
    return Batch(layers, torch.cat([long.logits, short.logits]), mask)


def sample_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Inverse CDF sampling, which on a CPU is several times faster than torch.multinomial."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    sums = probabilities.cumsum(-1)
    ids = torch.searchsorted(sums, torch.rand(len(sums), 1) * sums[:, -1:])
    return ids, probabilities.gather(1, ids).log()


def decode(model: Any, rows: Batch, tokens: int) -> tuple[Samples, Batch]:
    cache, logits, mask = create_cache(rows.layers, tokens), rows.logits, rows.mask
    samples = []
    for _ in range(tokens):
        samples.append(sample_tokens(logits))
        positions = None
        if mask is not None:
            positions = mask.sum(1, keepdim=True)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        output = model(
            samples[-1][0], cache=cache, attention_mask=mask, position_ids=positions
        )
        logits = output.logits[:, -1]
    ids, logprobs = (torch.cat(parts, 1) for parts in zip(*samples, strict=True))
    return Samples(ids, logprobs), create_batch(output)


def run_rollout(model: Any, prompts: Tensor, sizes: dict[str, int]) -> list[Samples]:
    """Returns the thoughts, the states and the continuations."""
    start = create_batch(model(prompts, use_cache=True, logits_to_keep=1))
    thoughts, thought = decode(
        model, start.fork(sizes["thoughts"]), sizes["thought_tokens"]
    )
    states, full = decode(model, thought.fork(sizes["states"]), sizes["state_tokens"])
    erased_cache = DynamicCache(start.fork(sizes["thoughts"] * sizes["states"]).layers)
    erased = create_batch(model(states.ids, cache=erased_cache, logits_to_keep=1))
    both_paths = concatenate_batches(full, erased)
    continuations, _ = decode(model, both_paths, sizes["continuation_tokens"])
    return [thoughts, states, continuations]


def standardize_rewards(rewards: Tensor) -> Tensor:
    deviation = rewards.std(-1, correction=0, keepdim=True)
    return (rewards - rewards.mean(-1, keepdim=True)) / (deviation + DEVIATION_FLOOR)


def accumulate_gradients(
    model: Any,
    prompts: Tensor,
    thoughts: Samples,
    states: Samples,
    sizes: dict[str, int],
) -> None:
    """One sequence for each state. A thought's loss is spread over its copies."""
    copies = sizes["states"]
    rewards = torch.rand(sizes["prompts"], sizes["thoughts"], copies)
    thought_advantages = (
        standardize_rewards(rewards.mean(-1)).reshape(-1, 1).expand_as(thoughts.ids)
    )
    state_advantages = standardize_rewards(rewards).reshape(-1, 1).expand_as(states.ids)

    def join(thought_values: Tensor, state_values: Tensor) -> Tensor:
        return torch.cat([thought_values.repeat_interleave(copies, 0), state_values], 1)

    targets = join(thoughts.ids, states.ids)
    old_logprobs = join(thoughts.logprobs, states.logprobs)
    advantages = join(thought_advantages / copies, state_advantages)
    starts = prompts.repeat_interleave(sizes["thoughts"] * copies, 0)
    inputs = torch.cat([starts, targets[:, :-1]], 1)
    trained_tokens = thoughts.ids.numel() + states.ids.numel()
    for rows in torch.arange(len(inputs)).split(copies):
        logits = model(
            inputs[rows], use_cache=False, logits_to_keep=targets.shape[1]
        ).logits
        logprobs = logits.log_softmax(-1).gather(2, targets[rows, :, None])[..., 0]
        ratio = (logprobs.float() - old_logprobs[rows]).exp()
        clipped = ratio.clamp(1 - EPSILON, 1 + EPSILON)
        surrogate = torch.minimum(ratio * advantages[rows], clipped * advantages[rows])
        (-surrogate.sum() / trained_tokens).backward()


def serve_requests(directory: str, sizes: dict[str, int]) -> None:
    model = AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.bfloat16, attn_implementation="sdpa"
    )
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=0, fused=True
    )
    shape = (sizes["prompts"], sizes["prompt_tokens"])
    prompts = torch.randint(model.config.vocab_size, shape)
    for _ in sys.stdin:
        start = time.perf_counter()
        with torch.inference_mode():
            samples = run_rollout(model, prompts, sizes)
        accumulate_gradients(model, prompts, samples[0], samples[1], sizes)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(part.ids.numel() for part in samples)
        print(tokens / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    serve_requests(sys.argv[1], json.loads(sys.argv[3]))
