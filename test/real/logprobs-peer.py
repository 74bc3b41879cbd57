"""Prints transformers' log-probability of each id after the first: MODEL IDS_AS_JSON."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM


def main(directory: str, ids: list[int]) -> None:
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokens = torch.tensor(ids)
    with torch.no_grad():
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
    print(json.dumps(logprobs.gather(1, tokens[1:, None])[:, 0].tolist()))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
