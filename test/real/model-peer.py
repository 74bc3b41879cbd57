"""Peer of model.check.js: reads a list of requests on stdin, prints transformers' results."""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def describe_weights(name: str, rows: list[int]) -> dict[str, Any]:
    loaded: Any = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    model, report = loaded
    return {
        "problems": [
            str(problem) for problems in report.values() for problem in problems
        ],
        "dtype": str(model.dtype),
        "stopTokenIds": model.generation_config.eos_token_id,
        "ropeFrequencies": model.model.rotary_emb.inv_freq.tolist(),
        "headRows": model.lm_head.weight[rows].tolist(),
    }


def handle_request(request: dict[str, Any]) -> dict[str, Any]:
    rows = request["rows"]
    tokenizer = AutoTokenizer.from_pretrained(request["model"])
    ids = [
        tokenizer.encode(text, add_special_tokens=False) for text in request["texts"]
    ]
    return {
        "size": len(tokenizer),
        "ids": ids,
        "decoded": [tokenizer.decode(each) for each in ids],
        "prompts": [
            tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
            for messages in request["conversations"]
        ],
        "weights": describe_weights(request["model"], rows) if rows else None,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    json.dump([handle_request(request) for request in json.load(sys.stdin)], sys.stdout)
