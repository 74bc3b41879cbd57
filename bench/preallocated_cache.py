"""A KV cache that is written in place. transformers' DynamicCache copies itself at every token,
and its StaticCache attends over its full capacity."""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer


class PreallocatedLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    def __init__(self, keys: Tensor, values: Tensor, extra_length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(keys, values)
        self.buffers = [
            torch.nn.functional.pad(part, (0, 0, 0, extra_length))
            for part in (keys, values)
        ]
        self.keys, self.values = keys, values

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        for buffer, part in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = part
        self.keys, self.values = (buffer[:, :, :end] for buffer in self.buffers)
        return self.keys, self.values


def create_cache(layers: Iterable[tuple[Tensor, Tensor]], extra_length: int) -> Cache:
    """Each layer's keys and values, with capacity for `extra_length` more tokens."""
    return Cache(
        layers=[
            PreallocatedLayer(keys, values, extra_length) for keys, values in layers
        ]
    )
