import test from "ava";
import { serializeProblem } from "../../dist/lib/data/load.js";
import { loadData, loadRows, omitSource, openTestGrader, writeTempFile } from "./helpers.js";

const r = String.raw;
const BOX = r`Put your final answer in \boxed{}.`;
const createMessage = (content) => ({ role: "user", content });

const ARITHMETIC = {
  question: "How much is left?",
  answer: [
    "Ada buys 3 boxes * 4 pens = <<3*4=12>>12 pens.",
    "They cost $24 because 12 x 2 = <<12*2=24>>24",
    "Count the change in dollars.",
    "So she has 1,030 - 24 = $1,006 after the pens.",
    "Then 1,006-6=$<<1006-6=1000>>1,000 is left.",
    "#### 1,000",
  ].join("\n"),
};
const GPQA = {
  Question: "Which?",
  "Correct Answer": "right\n",
  "Incorrect Answer 1": "one",
  "Incorrect Answer 2": "two",
  "Incorrect Answer 3": "three",
};
const ZEBRA = {
  puzzle: "Who lives where?",
  solution: {
    header: ["House", "Name"],
    rows: [
      ["1", "Eric"],
      ["2", "Ann"],
    ],
  },
};

const LAYOUTS = {
  "a question": [{ Problem: "Sum?", expected_answer: "025" }, `Sum?\n\n${BOX}`, "025", "math"],
  GSM8K: [ARITHMETIC, `How much is left?\n\n${BOX}`, "1,000", "math"],
  MATH: [
    { problem: "Half?", solution: r`It is $\boxed{\frac{1}{2}}$.` },
    `Half?\n\n${BOX}`,
    r`\frac{1}{2}`,
  ],
  DeepMath: [
    { question: "Sum?", final_answer: "3", r1_solution_1: "a</think>3" },
    `Sum?\n\n${BOX}`,
    "3",
  ],
  "a text prompt": [{ prompt: "1 + 2 = ", answer: 3 }, "1 + 2 = ", "3"],
  TRL: [{ prompt: [createMessage("Sum?")], solution: "$3$" }, "Sum?", "$3$"],
  "TRL's conversation": [
    {
      messages: [
        createMessage("Sum?"),
        { role: "assistant", content: r`<think>a</think>\boxed{3}` },
      ],
    },
    "Sum?",
    "3",
  ],
  verl: [
    { prompt: [createMessage("Sum?")], reward_model: { style: "rule", ground_truth: "3" } },
    "Sum?",
    "3",
  ],
  "operand columns": [{ question: "Sum?", a: 1, b: 2, c: 3, answer: 6 }, `Sum?\n\n${BOX}`, "6"],
  "BBH options": [
    { input: "Who?\n(A) Al\n(B) Bo", target: "(B)" },
    /Bo\n\nEnd with/,
    "B",
    "choice",
  ],
  "BBH words": [{ input: "True?", target: "No" }, /your answer.$/, "No", "exact"],
  MMLU: [
    { question: "Which?", choices: ["1", "2", "3"], answer: 2 },
    /\(C\) 3\n\nEnd/,
    "C",
    "choice",
  ],
  ARC: [
    { question: "Which?", choices: { text: ["x", "y"], label: ["1", "2"] }, answerKey: "2" },
    /\(B\) y/,
    "B",
    "choice",
  ],
  "option columns": [{ question: "Which?", A: "x", B: "y", answer: "b" }, /\(B\) y/, "B", "choice"],
  ZebraLogic: [
    ZEBRA,
    /{"House 1":{"Name":"___"},"House 2"/,
    JSON.stringify(ZEBRA.solution),
    "grid",
  ],
};

for (const [name, [row, prompt, answer, verifier = "math"]] of Object.entries(LAYOUTS)) {
  test(`${name} yields the expected prompt, answer and verifier, and round-trips`, async (t) => {
    const [problem] = await loadRows(t, [row]);
    t.is(problem.messages.length, 1);
    if (typeof prompt === "string") t.is(problem.messages[0].content, prompt);
    else t.regex(problem.messages[0].content, prompt);
    t.like(problem, { answer, verifier });
    const [reloaded] = await loadRows(t, [serializeProblem(problem)]);
    t.deepEqual(omitSource(reloaded), omitSource(problem));
  });
}

test("reloading a saved row does not duplicate the instruction or system prompt", async (t) => {
  const options = { instruction: "Be brief.", system_prompt: "You add." };
  const [problem] = await loadRows(t, [ARITHMETIC], options);
  const system = { role: "system", content: "You add." };
  t.deepEqual(problem.messages, [system, createMessage("How much is left?\n\nBe brief.")]);
  const [reloaded] = await loadRows(t, [serializeProblem(problem)], options);
  t.deepEqual(omitSource(reloaded), omitSource(problem));
});

test("rounds and prompt_ids are loaded unchanged", async (t) => {
  const rounds = [
    { thought: " a ", state: "" },
    { thought: "b", state: "c" },
  ];
  const row = { prompt_ids: [5, 0], verifier: "exact", rounds, erased_rounds: 1 };
  const [problem] = await loadRows(t, [row], { field: "rounds" });
  t.like(problem, { promptIds: [5, 0], rounds, erasedRounds: 1 });
  t.deepEqual(serializeProblem(problem), row);
});

test("a malformed row throws an error with its line number", async (t) => {
  const cases = [
    [{ prompt_ids: [1, -2] }, /token ids/],
    [{ prompt: [{ role: "robot", content: "x" }] }, /0.role/],
    [{ prompt: "x", rounds: [{ thought: "a" }] }, /0.state/],
    [{ prompt: "x", rounds: [{ thought: "a", state: "b" }], erased_rounds: 1 }, /erased_rounds/],
    [{ prompt: "x", answer: "1", verifier: "maths" }, /verifier must be one of/],
    [{ prompt: "x", answer: "1", verifier: "choice" }, /requires a letter/],
    [{ question: "x", choices: ["a", "b"], answer: 2 }, /none of 2 choices/],
    [{ question: "x", choices: ["1", "2"], answer: "1" }, /both a choice and an index/],
  ];
  for (const [row, message] of cases) {
    const expected = { name: "CerlError", message };
    const error = await t.throwsAsync(loadRows(t, [ARITHMETIC, row]), expected);
    t.regex(error.message, /rows.jsonl:2/);
  }
});

test("rows without the required field are skipped with a warning, or throw if all are", async (t) => {
  const rows = [{ question: "One?", answer: "" }, ARITHMETIC, { question: "Two?", answer: null }];
  const warnings = [];
  t.is((await loadRows(t, rows, { warnings })).length, 1);
  t.deepEqual(warnings, ["Skipped 2 rows with no answer: rows.jsonl:1, rows.jsonl:3."]);
  t.is((await loadRows(t, rows, { field: "prompt" })).length, 3);
  await t.throwsAsync(loadRows(t, rows, { field: "trace" }), {
    message: /rows.jsonl:1.*trace/,
  });
  await t.throwsAsync(loadRows(t, [...rows, { answer: 1 }], { field: "prompt" }), {
    message: /rows.jsonl:4: no prompt/,
  });
});

test("column options select top-level and nested fields", async (t) => {
  const rows = [{ Frage: "Sum?", meta: { truth: 3 }, answer: "other" }];
  const options = { prompt_column: "frage", answer_column: "meta.truth" };
  const [problem] = await loadRows(t, rows, options);
  t.like(problem, { messages: [createMessage(`Sum?\n\n${BOX}`)], answer: "3", row: rows[0] });
  await t.throwsAsync(loadRows(t, [ARITHMETIC], { solution_column: "work" }), {
    message: /no column "work"/,
  });
});

test("all rows of a file get the same verifier, regardless of limit", async (t) => {
  const rows = ["even", "3", r`\pi`].map((answer) => ({ question: "What?", answer }));
  const verifiers = (await loadRows(t, rows)).map(({ verifier }) => verifier);
  t.deepEqual(verifiers, ["math", "math", "math"]);
  t.is((await loadRows(t, rows, { limit: 1 }))[0].verifier, "math");
});

test("an MMLU file loads without a header", async (t) => {
  const filePath = await writeTempFile(t, "mmlu.csv", 'Which?,w,"x, y",y,z,B\nAnd?,1,2,3,4,D\n');
  const problems = await loadData(filePath);
  t.is(problems.map(({ answer }) => answer).join(), "B,D");
  t.regex(problems[0].messages[0].content, /^Which\?\n\n\(A\) w\n\(B\) x, y\n/);
});

test("GPQA choices are shuffled by seed, and the answer is the correct choice's letter", async (t) => {
  const letters = new Set();
  for (let seed = 0; seed < 24; seed++) {
    const [first, second] = await loadRows(t, [GPQA, GPQA], { seed });
    t.true(first.messages[0].content.includes(`(${first.answer}) right\n`));
    t.deepEqual(omitSource(second), omitSource(first));
    letters.add(first.answer);
  }
  t.is(letters.size, 4);
});

test("each step of an arithmetic solution becomes a thought, and its result the state", async (t) => {
  const [{ rounds }] = await loadRows(t, [ARITHMETIC], { field: "rounds" });
  t.deepEqual(rounds, [
    { thought: "Ada buys 3 boxes * 4 pens = 12 pens.", state: "Ada buys 12 pens." },
    { thought: "They cost $24 because 12 x 2 = 24", state: "They cost $24." },
    {
      thought: "Count the change in dollars.\nSo she has 1,030 - 24 = $1,006 after the pens.",
      state: "She has $1,006 after the pens.",
    },
    { thought: "Then 1,006-6=$1,000 is left.", state: r`The answer is \boxed{1,000}.` },
  ]);
});

test("a LaTeX solution is split between formulas, and later solutions are ignored", async (t) => {
  const first = r`Call the side of the smaller square $s$, and note that the two squares together cover the whole figure. Then \[s^2 = 25 - 16 = 9.\]`;
  const second = r`Since a side is positive, $s = \boxed{3}$.`;
  const solution = `${first}\n${second}\nAnother way gives $\\boxed{3}$ too.`;
  const [problem] = await loadRows(t, [{ problem: "Side?", solution }], {
    field: "rounds",
  });
  t.deepEqual(problem.rounds, [
    { thought: first, state: "So far: $s^2 = 9$." },
    { thought: second, state: r`The answer is \boxed{3}.` },
  ]);
  t.is((await (await openTestGrader(t)).grade(problem, problem.rounds[1].state)).score, 1);
});

test("a trace in any column is detected by its closing tag", async (t) => {
  const rows = [
    { question: "Sum?", answer: 3, "model (v2)": "1 + 2\n</think>\n\nIt is 3." },
    { question: "Sum?", answer: 3, r1_solution_1: "<think>1 + 2</think>It is 3." },
    { question: "Sum?", answer: 3, reasoning_content: "1 + 2", response: "It is 3." },
  ];
  const traces = (await loadRows(t, rows, { field: "trace" })).map(({ trace }) => trace);
  t.deepEqual(traces, Array(3).fill({ thought: "1 + 2", reply: "It is 3." }));
});

test("a completion with think tags is parsed into rounds", async (t) => {
  const row = { prompt: "Sum?", completion: "<think>a</think>b<think>c</think>d" };
  const [{ rounds }] = await loadRows(t, [row], { field: "rounds" });
  t.deepEqual(rounds, [
    { thought: "a", state: "b" },
    { thought: "c", state: "d" },
  ]);
});
