"""Peer of lora.check.js: prints the log-probabilities of some ids under an adapter, in PEFT."""

import json
import sys
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM


def compute_logprobs(model: Any, ids: torch.Tensor) -> Any:
    logits = model(ids[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()


def handle_request(directory: str, ids: list[int]) -> dict[str, Any]:
    model: Any = AutoPeftModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32
    )
    adapted = compute_logprobs(model, torch.tensor(ids))
    with model.disable_adapter():
        return {"adapted": adapted, "base": compute_logprobs(model, torch.tensor(ids))}


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        json.dump(
            [handle_request(**request) for request in json.load(sys.stdin)], sys.stdout
        )
