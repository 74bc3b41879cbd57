"""Runs the BFCL harness against `cerl serve`: python cerl_bfcl.py generate|evaluate ...

Accepts the arguments of `bfcl` and registers two models: `cerl` retains a reply's states
and erases its thoughts; `cerl-full` retains both.
"""

# The harness has no type declarations.
# mypy: allow-subclassing-any, allow-untyped-decorators

import re
import time
from typing import Any

from bfcl_eval.__main__ import cli
from bfcl_eval.constants.model_config import MODEL_CONFIG_MAPPING, ModelConfig
from bfcl_eval.model_handler.local_inference.qwen_fc import QwenFCHandler
from overrides import override

THINK = "<think>"
THOUGHT = re.compile(r"<think>(.*?)(?:</think>|\Z)", re.DOTALL)
OPEN_THOUGHT = re.compile(r"<think>(?!.*</think>).*", re.DOTALL)
REPLY_PLACEHOLDER = re.compile("\0(\\d+)\0")
# The harness's default limits for local models.
MAX_TOKENS = 4096
TIMEOUT_SECONDS = 72_000

Json = dict[str, Any]


class CerlHandler(QwenFCHandler):
    """The harness's prompt for Qwen, with previous replies inserted verbatim."""

    erase_thoughts = True

    @override
    def _format_prompt(self, messages: list[Json], function: list[Json]) -> str:
        # The base class truncates replies at their last thought, so pass placeholders.
        masked = [
            {**message, "content": f"\0{index}\0"}
            if message["role"] == "assistant"
            else message
            for index, message in enumerate(messages)
        ]
        prompt: str = super()._format_prompt(masked, function)
        return REPLY_PLACEHOLDER.sub(lambda m: messages[int(m[1])]["content"], prompt)

    @override(check_signature=False)
    def _query_prompting(self, inference_data: Json) -> tuple[Any, float]:
        # Training forces the first <think> token, but a raw completion does not.
        prefix = THINK if THINK in self.tokenizer.get_added_vocab() else ""
        prompt = self._format_prompt(
            inference_data["message"], inference_data["function"]
        )
        inference_data["inference_input_log"] = {"formatted_prompt": prompt + prefix}
        start = time.time()
        response = self.client.completions.create(
            model=self.model_name,
            prompt=prompt + prefix,
            temperature=self.temperature,
            max_tokens=MAX_TOKENS,
            extra_body={"erase": "exact" if self.erase_thoughts else "none"},
            timeout=TIMEOUT_SECONDS,
        )
        response.choices[0].text = prefix + response.choices[0].text
        return response, time.time() - start

    @override
    def _parse_query_response_prompting(self, api_response: Any) -> Json:
        text = api_response.choices[0].text
        states = THOUGHT.sub("", text)
        content = states if self.erase_thoughts else OPEN_THOUGHT.sub("", text)
        return {
            "model_responses": states,
            "reasoning_content": "\n\n".join(THOUGHT.findall(text)),
            "model_responses_message_for_chat_history": {
                "role": "assistant",
                "content": content,
            },
            "input_token": api_response.usage.prompt_tokens,
            "output_token": api_response.usage.completion_tokens,
        }

    @override
    def decode_execute(self, result: str, has_tool_call_tag: bool) -> list[str]:
        # The harness joins these names into Python source and evaluates it.
        for call in self._extract_tool_calls(result):
            names = [*call["name"].split("."), *call["arguments"].keys()]
            if not all(name.isidentifier() for name in names):
                raise ValueError(f"Tool and argument names must be identifiers: {call}")
        calls: list[str] = super().decode_execute(result, has_tool_call_tag)
        return calls


class FullPathHandler(CerlHandler):
    erase_thoughts = False


def register_models() -> None:
    for name, handler in {"cerl": CerlHandler, "cerl-full": FullPathHandler}.items():
        MODEL_CONFIG_MAPPING[name] = ModelConfig(
            model_name=name,
            display_name=name,
            url="",
            org="",
            license="",
            model_handler=handler,
        )


if __name__ == "__main__":
    register_models()
    cli()
