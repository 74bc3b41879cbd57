"""Prints what transformers renders of the conversations in a JSON file."""

import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    texts = []
    for text in request["objects"]:
        call = {
            "type": "function",
            "function": {"name": "f", "arguments": json.loads(text)},
        }
        messages = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "3"},
        ]
        rendered, _ = render_jinja_template(
            [messages],
            tools=[json.loads(text)],
            chat_template=request["template"],
            add_generation_prompt=True,
        )
        texts.append(rendered[0])
    json.dump(texts, sys.stdout)


if __name__ == "__main__":
    main()
