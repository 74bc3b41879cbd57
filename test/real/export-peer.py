"""Peer of export.check.js: reads a list of requests on stdin, prints transformers' results."""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def handle_request(request: dict[str, Any]) -> dict[str, Any]:
    directory = request["model"]
    tokenizer = AutoTokenizer.from_pretrained(directory)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    model, report = loaded
    dtype = str(model.dtype)
    with torch.no_grad():
        logits = model.float()(torch.tensor([request["ids"]])).logits[0]
    return {
        "problems": [
            str(problem) for problems in report.values() for problem in problems
        ],
        "dtype": dtype,
        # Rows past the tokenizer's last token are padding, which cerl masks.
        "logprobs": logits[:, : len(tokenizer)].log_softmax(-1).tolist(),
        "renderings": [
            {
                "text": tokenizer.apply_chat_template(**arguments, tokenize=False),
                "ids": tokenizer.apply_chat_template(**arguments, return_dict=False),
            }
            for arguments in request["renderings"]
        ],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    json.dump([handle_request(request) for request in json.load(sys.stdin)], sys.stdout)
