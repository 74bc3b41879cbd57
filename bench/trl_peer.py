"""The TRL peer. Each stdin line starts a GRPO step; the response is tokens per second.

Arguments: the model's directory, the threads, and the sizes as JSON.
"""

import contextlib
import json
import random
import string
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

MAX_STEPS = 1000
RESPONSES = sys.stdout


class StepTimer(TrainerCallback):  # type: ignore[misc]
    """Blocks the trainer between steps, and grades each completion at random."""

    def __init__(self) -> None:
        self.start = 0.0
        self.tokens = 0

    def compute_rewards(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.tokens = sum(len(ids) for ids in completion_ids)
        return [random.random() for _ in completion_ids]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not sys.stdin.readline():
            sys.exit()
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = time.perf_counter() - self.start
        print(self.tokens / seconds, file=RESPONSES, flush=True)


def create_random_prompt(tokens: int) -> str:
    """The tokenizer of a model with random weights makes one token of each letter."""
    return "".join(random.choices(string.ascii_letters, k=tokens))


def serve_requests(directory: str, work: dict[str, int], output_dir: str) -> None:
    prompts = [
        create_random_prompt(work["promptTokens"]) for _ in range(work["prompts"])
    ]
    config = GRPOConfig(
        output_dir=output_dir,
        use_cpu=True,
        model_init_kwargs={"dtype": torch.bfloat16, "attn_implementation": "sdpa"},
        # The weights are bfloat16 already, so autocast has nothing to add.
        bf16=False,
        activation_checkpointing=False,
        optim="adamw_torch_fused",
        beta=0.0,
        num_generations=work["samples"],
        per_device_train_batch_size=work["samples"],
        gradient_accumulation_steps=work["prompts"],
        max_completion_length=work["newTokens"],
        generation_kwargs={"min_new_tokens": work["newTokens"]},
        max_steps=MAX_STEPS,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    timer = StepTimer()
    trainer = GRPOTrainer(
        model=directory,
        args=config,
        reward_funcs=timer.compute_rewards,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        callbacks=[timer],
    )
    trainer.train()


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.redirect_stdout(sys.stderr),
    ):
        serve_requests(sys.argv[1], json.loads(sys.argv[3]), temporary_directory)
