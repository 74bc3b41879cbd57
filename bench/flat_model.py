"""Qwen3-1.7B's layers for flat_peer.py, compiled by PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

LAYER_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE, VOCAB_SIZE = 28, 2048, 6144, 151_936
HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM = 16, 8, 128
BF16 = torch.bfloat16

Layer = dict[str, Tensor]


def create_matrix(output_count: int, input_count: int) -> Tensor:
    return (0.02 * torch.randn(output_count, input_count)).to(BF16)


def create_layer() -> Layer:
    return {
        "attention_norm": torch.ones(HIDDEN_SIZE, dtype=BF16),
        "mlp_norm": torch.ones(HIDDEN_SIZE, dtype=BF16),
        "head_norm": torch.ones(HEAD_DIM, dtype=BF16),
        "qkv": create_matrix((HEAD_COUNT + 2 * KV_HEAD_COUNT) * HEAD_DIM, HIDDEN_SIZE),
        "output": create_matrix(HIDDEN_SIZE, HEAD_COUNT * HEAD_DIM),
        "gate_up": create_matrix(2 * INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "down": create_matrix(HIDDEN_SIZE, INTERMEDIATE_SIZE),
    }


class Model:
    def __init__(self) -> None:
        self.layers = [create_layer() for _ in range(LAYER_COUNT)]
        self.embedding = create_matrix(VOCAB_SIZE, HIDDEN_SIZE)
        self.final_norm = torch.ones(HIDDEN_SIZE, dtype=BF16)
        self.frequencies: Tensor = 1e6 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        self.parameters = [self.embedding, self.final_norm]
        self.parameters += [
            tensor for layer in self.layers for tensor in layer.values()
        ]


def apply_rms_norm(hidden: Tensor, weight: Tensor) -> Tensor:
    hidden = hidden.float()
    scale = torch.rsqrt(hidden.square().mean(-1, keepdim=True) + 1e-6)
    return (hidden * scale * weight).to(BF16)


def project_heads(
    hidden: Tensor, layer: Layer, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the rotated query and key heads, and the value heads."""
    normalized = apply_rms_norm(hidden, layer["attention_norm"])
    qkv = functional.linear(normalized, layer["qkv"]).unflatten(-1, (-1, HEAD_DIM))
    rotated_count = HEAD_COUNT + KV_HEAD_COUNT
    heads = apply_rms_norm(qkv[..., :rotated_count, :], layer["head_norm"])
    low, high = heads.float().chunk(2, -1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(BF16)
    return rotated, qkv[..., rotated_count:, :]


def finish_layer(hidden: Tensor, attended: Tensor, layer: Layer) -> Tensor:
    hidden = hidden + functional.linear(attended, layer["output"])
    normalized = apply_rms_norm(hidden, layer["mlp_norm"])
    gate, up = functional.linear(normalized, layer["gate_up"]).chunk(2, -1)
    return hidden + functional.linear(functional.silu(gate) * up, layer["down"])


@torch.compile(dynamic=False)
def start_decode(
    tokens: Tensor,
    lengths: Tensor,
    embedding: Tensor,
    layer: Layer,
    frequencies: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    angles = (lengths[:, None] * frequencies)[:, None]
    hidden, cos, sin = embedding[tokens], angles.cos(), angles.sin()
    return hidden, torch.cat(project_heads(hidden, layer, cos, sin), 1), cos, sin


@torch.compile(dynamic=False)
def decode_layer(
    hidden: Tensor,
    attended: Tensor,
    layer: Layer,
    next_layer: Layer | None,
    cos: Tensor,
    sin: Tensor,
) -> tuple[Tensor, Tensor]:
    """Everything between two attention calls. After the last layer, the heads are empty."""
    hidden = finish_layer(hidden, attended.flatten(1), layer)
    if next_layer is None:
        return hidden, hidden.new_empty(0)
    return hidden, torch.cat(project_heads(hidden, next_layer, cos, sin), 1)


@torch.compile(dynamic=False)
def sample_tokens(
    hidden: Tensor, weight: Tensor, embedding: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the tokens and their log-probabilities."""
    logits = functional.linear(apply_rms_norm(hidden, weight), embedding).float()
    tokens = (logits - (-torch.rand_like(logits).log()).log()).argmax(-1)
    return tokens, logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(-1)


@torch.compile(dynamic=False)
def train_layer(hidden: Tensor, layer: Layer, cos: Tensor, sin: Tensor) -> Tensor:
    rotated, values = project_heads(hidden, layer, cos, sin)
    attended = functional.scaled_dot_product_attention(
        rotated[:, :, :HEAD_COUNT].transpose(1, 2),
        rotated[:, :, HEAD_COUNT:].transpose(1, 2),
        values.transpose(1, 2),
        is_causal=True,
        enable_gqa=True,
    )
    return finish_layer(hidden, attended.transpose(1, 2).flatten(2), layer)


@torch.compile(dynamic=False)
def compute_loss(
    hidden: Tensor, weight: Tensor, embedding: Tensor, targets: Tensor
) -> Tensor:
    logits = functional.linear(apply_rms_norm(hidden, weight), embedding).float()
    logprobs = -functional.cross_entropy(logits, targets, reduction="none")
    ratio = (logprobs - logprobs.detach()).exp()
    return -torch.minimum(ratio, ratio.clamp(0.8, 1.2)).mean()
