/** Like thinking models' templates: truncates replies and inserts an empty final thought. */
export const TRUNCATING = String.raw`{% if messages[0].role == "system" %}
{{- "<|im_start|>system\n" + messages[0].content }}
{%- set messages = messages[1:] %}
{%- else %}
{{- "<|im_start|>system\nBe helpful." }}
{%- endif %}
{%- for tool in tools or [] %}{{ "\n" + (tool | tojson) }}{% endfor %}
{{- "<|im_end|>\n" }}
{%- for message in messages %}
  {{- "<|im_start|>" + message.role + "\n" }}
  {%- if message.role == "assistant" %}
    {%- if loop.last or message.reasoning_content %}
      {{- "<think>\n" + (message.reasoning_content or "") + "\n</think>\n\n" }}
    {%- endif %}
    {%- generation %}
    {{- (message.content or "").split("</think>")[-1] | trim }}
    {%- endgeneration %}
    {%- if "tool_calls" in message %}{{ "call " + (message.tool_calls[0].function | tojson) }}{% endif %}
  {%- else %}
    {{- message.content }}
  {%- endif %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_start|>assistant\n" + ("<think>\n\n</think>\n\n" if enable_thinking is false else "") }}
{%- endif %}
`;

/** Ends the generation prompt with `<think>`, and has no other handling of thoughts. */
export const THINK_PREFIXED = String.raw`{% for message in messages %}{{ message.role + ":" + message.content + "\n" }}{% endfor %}{% if add_generation_prompt %}{{ "assistant:<think>\n" }}{% endif %}`;

/** Trims a reply and prefixes a space that the generation prompt omits. */
export const SPACE_PREFIXED = `{% for message in messages %}[{{ message.role }}] {{ message.content | trim }};{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}`;

export const TOOLS = [{ type: "function", function: { name: "add", description: "x<y 中" } }];
export const CALLS = [{ type: "function", function: { name: "add", arguments: { z: 1, a: 2 } } }];

export const createUserMessage = (content) => ({ role: "user", content });
export const createReply = (content, fields) => ({ role: "assistant", content, ...fields });
