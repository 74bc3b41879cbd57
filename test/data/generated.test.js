import test from "ava";
import {
  DEMO_LIMITS,
  DEMO_WORDS,
  generateDemoProblems,
  generateLongAnswerExamples,
  generateWarmStartExamples,
} from "../../dist/lib/data/demo.js";
import { serializeProblem } from "../../dist/lib/data/load.js";
import { loadData, loadRows, omitSource, openTestGrader } from "./helpers.js";

const getPrompt = (problem) => problem.messages[0].content;

/** Reference solvers that compute the answer from the prompt text only. */
const SOLVERS = {
  counting(prompt) {
    const changes = [...prompt.matchAll(/(has|buys|finds|wins|sells|loses|away) (\d+)/g)];
    const signed = changes.map(([, verb, n]) => (/sells|loses|away/.test(verb) ? -n : +n));
    return String(signed.reduce((sum, change) => sum + change));
  },
  relay(prompt) {
    const [, first, start] = /(\w+) has (\d+)/.exec(prompt);
    const counts = { [first]: +start };
    const steps = prompt.matchAll(/(\w+) has (\d+) (\w+) than (\w+)/g);
    for (const [, name, n, direction, source] of steps) {
      counts[name] = counts[source] + (direction === "more" ? +n : -n);
    }
    return String(counts[/does (\w+) have/.exec(prompt)[1]]);
  },
  swaps(prompt) {
    const owners = new Map([...prompt.matchAll(/(\w+) has the (\w+)\./g)].map((m) => [m[1], m[2]]));
    for (const [, first, second] of prompt.matchAll(/(\w+) and (\w+) swap/g)) {
      const object = owners.get(first);
      owners.set(first, owners.get(second)).set(second, object);
    }
    return [...owners].find(([, object]) => prompt.includes(`Who has the ${object} now`))[0];
  },
  liars: (prompt) => ((prompt.match(/ lies\./g) ?? []).length % 2 === 0 ? "Yes" : "No"),
};

for (const [name, solve] of Object.entries(SOLVERS)) {
  test(`task:${name} has correct answers and one round per step`, async (t) => {
    const grader = await openTestGrader(t);
    for (const difficulty of [1, 4, 10]) {
      const problems = await loadData(`task:${name}`, { difficulty, limit: 40 });
      t.is(problems.length, 40);
      for (const problem of problems) {
        t.is(problem.answer, solve(getPrompt(problem)));
        t.is(problem.rounds.length, difficulty);
        t.is((await grader.grade(problem, problem.rounds.at(-1).state)).score, 1);
      }
    }
  });

  test(`task:${name} has no duplicate question within or across splits`, async (t) => {
    const loadSplit = (split) => loadData(`task:${name}`, { difficulty: 1, limit: 500, split });
    const prompts = [...(await loadSplit("train")), ...(await loadSplit("test"))].map(getPrompt);
    t.true(prompts.length > 550);
    t.is(new Set(prompts).size, prompts.length);
  });
}

test("task:relay states omit the required count with probability 0.5", async (t) => {
  const problems = await loadData("task:relay", { difficulty: 2, limit: 400 });
  const retained = problems.filter((problem) => {
    const [, required] = /Step 2: .* than (\w+)/.exec(getPrompt(problem));
    return problem.rounds[0].state.includes(`${required} has`);
  });
  t.true(retained.length > 160 && retained.length < 240);
});

test("an unknown task throws an error that lists the valid tasks", async (t) => {
  await t.throwsAsync(loadData("task:chess"), { message: /task:counting, task:relay, task:swaps/ });
});

function solveDemo(prompt) {
  const values = {};
  let sum = 0;
  let references = 0;
  for (const word of prompt.split(" ")) {
    const isReference = /^[A-J]$/.test(word);
    if (isReference && references++ % 2 === 0) sum = 0;
    sum = (sum + (isReference ? values[word.toLowerCase()] : Number(word[2]))) % 10;
    if (!isReference) values[word[0]] = sum;
    else if (references === 2) values.f = sum;
  }
  return `z= ${sum}`;
}

test("demo answers match a reference solver", (t) => {
  t.is(solveDemo("a:5 b+3 c+2 d+3 e+1 B E g+3 h+3 i+3 j+1 F I"), "z= 3");
  const problems = generateDemoProblems("test", 300, 1);
  for (const problem of problems) t.is(problem.answer, solveDemo(getPrompt(problem)));
});

test("the demo's train and test splits have disjoint constants", (t) => {
  const getConstants = (problem) => getPrompt(problem).replace(/ [A-J]/g, "");
  const heldOut = new Set(generateDemoProblems("test", 3000, 1).map(getConstants));
  const training = [
    ...generateDemoProblems("train", 2000, 2),
    ...generateWarmStartExamples(2000, 3),
  ];
  t.false(training.some((problem) => heldOut.has(getConstants(problem))));
});

test("demo examples are deterministic and respect the vocabulary and token limits", (t) => {
  t.deepEqual(generateWarmStartExamples(20, 1), generateWarmStartExamples(20, 1));
  t.notDeepEqual(generateWarmStartExamples(20, 1), generateWarmStartExamples(20, 2));
  const words = new Set();
  for (const problem of generateWarmStartExamples(1000, 1)) {
    for (const { thought, state } of problem.rounds) {
      t.true(thought.split(" ").length <= DEMO_LIMITS.max_thought_tokens);
      t.true(state.split(" ").length <= DEMO_LIMITS.max_state_tokens);
      for (const word of `${getPrompt(problem)} ${thought} ${state}`.split(" ")) words.add(word);
    }
  }
  t.deepEqual([...words].sort(), DEMO_WORDS.toSorted());
});

test("a warm-start thought guesses or recomputes if and only if a value was erased", (t) => {
  const counts = { guesses: 0, misses: 0, retained: 0 };
  const examples = generateWarmStartExamples(3000, 1);
  for (const example of examples) {
    const { rounds, erasedRounds, answer } = example;
    for (const round of [1, 2]) {
      const required = getPrompt(example).match(round === 1 ? /[A-E]/g : /[F-J]/g);
      const { state } = rounds[round - 1];
      const isErased = required.some((name) => !state.includes(name.toLowerCase()));
      const isValueMissing = /\?|redo/.test(rounds[round].thought);
      t.is(isValueMissing, round <= erasedRounds && isErased);
      counts.misses += isValueMissing;
      counts.guesses += rounds[round].thought.includes("?");
    }
    if (!rounds.some(({ thought }) => thought.includes("?"))) t.is(rounds[2].state, answer);
    counts.retained += rounds[0].state.split("=").length - 1;
  }
  t.true(Math.abs(counts.guesses / counts.misses - 0.7) < 0.04);
  t.true(Math.abs(counts.retained / (5 * examples.length) - 0.5) < 0.02);
});

test("long-answer examples list every value and end with the correct answer", (t) => {
  for (const { rounds, answer } of generateLongAnswerExamples(200, 1)) {
    t.regex(rounds[0].state, /^a= \d b= \d c= \d d= \d e= \d ;1$/);
    t.regex(rounds[1].state, /^f= \d g= \d h= \d i= \d j= \d ;2$/);
    t.is(rounds[2].state, answer);
  }
});

test("demo examples round-trip through JSONL", async (t) => {
  const examples = [...generateWarmStartExamples(20, 1), ...generateDemoProblems("test", 5, 1)];
  const loaded = await loadRows(t, examples.map(serializeProblem));
  t.deepEqual(loaded.map(omitSource), examples.map(omitSource));
});
