/**
 * A two-turn tool-use task. The second turn requires a value computed in the first turn's thought.
 *
 *     user   a:5 b+3 c+2 d+3 e+1 C      a = 5, b = a + 3 and so on to e, all mod 10
 *     model  dial {"to": 4}             e
 *     tool   +2                         the offset, returned only if `to` is correct
 *     model  open {"code": 2}           the queried value, c, plus the offset
 */
import { deriveSeed, Random } from "../common/random.js";
import type { DemonstrationRound, Problem } from "../rewards/types.js";
import type { Action, Environment } from "../rollout/environment.js";
import type { Message, ToolCall, ToolDefinition } from "../tokenizer/types.js";

export const SAFE_TASK = "task:safe";

const MODULUS = 10;
const INCREMENTS = [1, 2, 3];
const VARIABLE_NAMES = ["a", "b", "c", "d", "e"];
/** Excludes the last value, which remains in the context as the argument of `dial`. */
const QUERY_NAMES = VARIABLE_NAMES.slice(0, -1);
const GUESS_TOKEN = "?";
const CODE_PREFIX = "code=";
const RETAIN_PROBABILITY = 0.5;
const DIGITS = Array.from({ length: MODULUS }, (_, digit) => digit);

function defineTool(name: string, description: string, key: string): ToolDefinition {
  const properties = { [key]: { type: "integer", minimum: 0, maximum: MODULUS - 1 } };
  return { name, description, parameters: { type: "object", properties, required: [key] } };
}

const TOOLS = [
  defineTool("dial", "Turns the dial to e, and shows the offset", "to"),
  defineTool("open", "Tries the value named in capitals plus the offset, mod 10, once", "code"),
];

function createDialCall(dialValue: number): ToolCall {
  return { name: "dial", arguments: `{"to": ${dialValue}}` };
}

function createOpenCall(code: number): ToolCall {
  return { name: "open", arguments: `{"code": ${code}}` };
}

/** A word-level vocabulary for this task. The template omits the tools, which the model learns. */
export const SAFE_VOCABULARY = {
  words: [
    ...DIGITS.flatMap((digit) => [`${digit}`, `a:${digit}`, `${digit}}}`]),
    ...["", ...VARIABLE_NAMES.slice(1)].flatMap((name) =>
      INCREMENTS.map((increment) => `${name}+${increment}`),
    ),
    ...VARIABLE_NAMES.flatMap((name) => [`${name}=`, name.toUpperCase()]),
    ...'<tool_call> {"name": "dial", "open", "arguments": {"to": {"code": </tool_call>'.split(" "),
    ...["<tool_response>", "</tool_response>", GUESS_TOKEN, CODE_PREFIX],
  ],
  chat_template: `{% for message in messages %}
{% if message.role == "tool" %}
<tool_response> {{ message.content }} </tool_response>
{% else %}
{{ message.content }}
{% endif %}
{% for call in message.tool_calls or [] %}
<tool_call> {"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}} </tool_call>
{% endfor %}
{% if message.role == "assistant" %}
{{ eos_token }}
{% endif %}
{% endfor %}`,
};

interface Combination {
  values: number[];
  queryIndex: number;
  offset: number;
}

/** Accepts one tool call per turn. An incorrect call ends the episode. */
class SafeEnvironment implements Environment {
  readonly tools = TOOLS;
  readonly #combination: Combination;
  #stage: "locked" | "dialled" | "open" | "jammed" = "locked";

  constructor(combination: Combination) {
    this.#combination = combination;
  }

  respond({ calls }: Action): Message[] {
    const { values, queryIndex, offset } = this.#combination;
    const isCall = (call: ToolCall): boolean =>
      calls.length === 1 && calls[0].name === call.name && calls[0].arguments === call.arguments;
    if (this.#stage === "locked" && isCall(createDialCall(values[values.length - 1]))) {
      this.#stage = "dialled";
      return [{ role: "tool", content: `+${offset}` }];
    }
    const code = (values[queryIndex] + offset) % MODULUS;
    this.#stage = this.#stage === "dialled" && isCall(createOpenCall(code)) ? "open" : "jammed";
    return [];
  }

  fork(): SafeEnvironment {
    const copy = new SafeEnvironment(this.#combination);
    copy.#stage = this.#stage;
    return copy;
  }

  score(): boolean {
    return this.#stage === "open";
  }
}

/**
 * The first state includes each value with probability 0.5. If `isErased` and that state omits the
 * queried value, the second thought guesses it.
 */
function generateRounds(
  { values, queryIndex, offset }: Combination,
  isErased: boolean,
  random: Random,
): DemonstrationRound[] {
  const assignments = values.map((value, index) => `${VARIABLE_NAMES[index]}= ${value}`);
  const retainMask = QUERY_NAMES.map(() => random.nextFloat() < RETAIN_PROBABILITY);
  const isVisible = !isErased || retainMask[queryIndex];
  const value = isVisible ? values[queryIndex] : random.nextInt(MODULUS);
  const code = (value + offset) % MODULUS;
  const name = VARIABLE_NAMES[queryIndex];
  const lookupTokens = [name.toUpperCase(), ...(isVisible ? [] : [GUESS_TOKEN]), `${name}=`];
  return [
    {
      thought: assignments.join(" "),
      state: assignments.filter((_, index) => retainMask[index]).join(" "),
      tool_calls: [createDialCall(values[values.length - 1])],
      response: [{ role: "tool", content: `+${offset}` }],
    },
    {
      thought: [...lookupTokens, value, `+${offset}`, CODE_PREFIX, code].join(" "),
      state: "",
      tool_calls: [createOpenCall(code)],
    },
  ];
}

/** `selectSplit` assigns a value sequence to a split by its hash, so the splits are disjoint. */
export function generateSafeProblems(
  split: string,
  problemCount: number,
  selectSplit: (hash: number) => string,
): Problem[] {
  const random = new Random(0, SAFE_TASK, split);
  const problems: Problem[] = [];
  while (problems.length < problemCount) {
    const values = [random.nextInt(MODULUS)];
    const words = [`a:${values[0]}`];
    for (const name of VARIABLE_NAMES.slice(1)) {
      const increment = random.pick(INCREMENTS);
      values.push((values[values.length - 1] + increment) % MODULUS);
      words.push(`${name}+${increment}`);
    }
    if (selectSplit(deriveSeed(0, ...values).high) !== split) continue;
    const queryIndex = random.nextInt(QUERY_NAMES.length);
    const combination = { values, queryIndex, offset: random.pick(INCREMENTS) };
    const prompt = [...words, QUERY_NAMES[queryIndex].toUpperCase()].join(" ");
    const erasedRounds = random.nextInt(2);
    problems.push({
      sourceLocation: `${SAFE_TASK}/${split}:${problems.length + 1}`,
      messages: [{ role: "user", content: prompt }],
      environment: new SafeEnvironment(combination),
      verifier: "exact",
      rounds: generateRounds(combination, erasedRounds > 0, random),
      erasedRounds,
      row: { prompt, offset: combination.offset },
    });
  }
  return problems;
}
