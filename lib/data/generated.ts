/** Synthetic English tasks with one step per round. `difficulty` is the step count. */
import { CerlError } from "../common/errors.js";
import { deriveSeed, Random } from "../common/random.js";
import type { DemonstrationRound, Problem, VerifierName } from "../rewards/types.js";
import { formatFinalState, INSTRUCTIONS } from "./answers.js";
import type { LoadOptions } from "./problem.js";
import { addInstructions } from "./prompts.js";
import { generateSafeProblems, SAFE_TASK } from "./safe.js";
import type { RequiredField } from "./types.js";

export const TASK_PREFIX = "task:";

const SPLIT_SIZES = { train: 10_000, validation: 1000, test: 1000 };
/** Indexed by the question's hash, so the splits are disjoint. */
const SPLIT_BUCKETS = ["test", "validation", ...Array<string>(8).fill("train")];
const MAX_PROBLEM_COUNT = 100_000;
/** A split is considered exhausted after this many consecutive attempts with no new question. */
const MAX_DUPLICATE_ATTEMPTS = 2000;

const NAMES = "Ann Ben Carl Dana Eve Finn Gus Hana Ivan Jade Kim Leo Mia Noah Omar Pia".split(" ");
/** `task:relay` requires up to 20 names. */
const RELAY_NAMES = [...NAMES, "Rosa", "Sam", "Tom", "Will"];
const ITEM_NAMES = "apples coins cards pens shells stamps marbles books".split(" ");
const OBJECT_NAMES = "ball book cup hat key lamp map ring".split(" ");
const MAX_ITEM_COUNT = 20;
const MAX_DELTA = 9;
const TRADER_COUNT = 4;

interface TaskInstance {
  premise: string;
  /** Each step's `statement` in the question, and the round that solves it. */
  steps: (DemonstrationRound & { statement: string })[];
  question: string;
  answer: string;
}

/** Chooses the sign of `delta` at random, unless only one keeps `count` in [2, MAX_COUNT]. */
function shouldIncrement(random: Random, count: number, delta: number): boolean {
  return count - delta < 2 || (count + delta <= MAX_ITEM_COUNT && random.nextInt(2) === 0);
}

function generateCounting(random: Random, length: number): TaskInstance {
  const name = random.pick(NAMES);
  const itemName = random.pick(ITEM_NAMES);
  let count = 2 + random.nextInt(MAX_DELTA);
  const premise = `${name} has ${count} ${itemName}.`;
  const steps = Array.from({ length }, () => {
    const delta = 1 + random.nextInt(MAX_DELTA);
    const isIncrement = shouldIncrement(random, count, delta);
    const verb = random.pick(
      isIncrement ? ["buys", "finds", "wins"] : ["sells", "loses", "gives away"],
    );
    const statement = `${name} ${verb} ${delta}.`;
    const equation = `${count} ${isIncrement ? "+" : "-"} ${delta}`;
    count += isIncrement ? delta : -delta;
    const thought = `${statement} ${equation} = ${count}.`;
    return { statement, thought, state: `${name} has ${count}.` };
  });
  const question = `How many ${itemName} does ${name} have now?`;
  return { premise, steps, question, answer: String(count) };
}

function generateSwaps(random: Random, length: number): TaskInstance {
  const names = random.toShuffled(NAMES).slice(0, TRADER_COUNT);
  const objects = random.toShuffled(OBJECT_NAMES).slice(0, TRADER_COUNT);
  const premise = names.map((name, index) => `${name} has the ${objects[index]}.`).join(" ");
  let holder = random.pick(names);
  const object = objects[names.indexOf(holder)];
  const steps = Array.from({ length }, () => {
    const [firstName, secondName] = random.toShuffled(names);
    const statement = `${firstName} and ${secondName} swap.`;
    const previousHolder = holder;
    if (holder === firstName) holder = secondName;
    else if (holder === secondName) holder = firstName;
    const result = holder === previousHolder ? `It stays with ${holder}.` : `It goes to ${holder}.`;
    const thought = `${statement} ${previousHolder} had the ${object}. ${result}`;
    return { statement, thought, state: `${holder} has the ${object}.` };
  });
  return { premise, steps, question: `Who has the ${object} now?`, answer: holder };
}

function generateLiars(random: Random, length: number): TaskInstance {
  const names = random.toShuffled(NAMES);
  const formatClaim = (name: string, isHonest: boolean): string =>
    `${name} ${isHonest ? "tells the truth" : "lies"}.`;
  let isHonest = random.nextInt(2) === 0;
  const premise = formatClaim(names[0], isHonest);
  const steps = Array.from({ length }, (_, index) => {
    const claimsHonest = random.nextInt(2) === 0;
    const statement = `${names[index + 1]} says ${formatClaim(names[index], claimsHonest)}`;
    const fact = formatClaim(names[index], isHonest);
    isHonest = claimsHonest === isHonest;
    const thought = `${statement} We know ${fact} So the claim is ${isHonest}.`;
    return { statement, thought, state: formatClaim(names[index + 1], isHonest) };
  });
  const question = `Does ${names[length]} tell the truth?`;
  return { premise, steps, question, answer: isHonest ? "Yes" : "No" };
}

/**
 * Each step but the last computes two counts, and the next step uses one of them. A state includes
 * each count with probability 0.5, so a model that imitates the states depends on its thoughts.
 */
function generateRelay(random: Random, length: number): TaskInstance {
  const names = random.toShuffled(RELAY_NAMES);
  const itemName = random.pick(ITEM_NAMES);
  let sourceEntry = { name: names[0], count: 2 + random.nextInt(MAX_DELTA) };
  const premise = `${sourceEntry.name} has ${sourceEntry.count} ${itemName}.`;
  const steps = Array.from({ length }, (_, step) => {
    const results = Array.from({ length: step === length - 1 ? 1 : 2 }, (_, index) => {
      const name = names[1 + 2 * step + index];
      const delta = 1 + random.nextInt(MAX_DELTA);
      const isIncrement = shouldIncrement(random, sourceEntry.count, delta);
      const count = sourceEntry.count + (isIncrement ? delta : -delta);
      const statement = `${name} has ${delta} ${isIncrement ? "more" : "fewer"} than ${sourceEntry.name}.`;
      const sum = `${name} ${sourceEntry.count}${isIncrement ? "+" : "-"}${delta}=${count}.`;
      return { name, count, statement, sum };
    });
    sourceEntry = random.pick(results);
    const retainedResults = results.filter(() => random.nextInt(2) === 0);
    return {
      statement: results.map(({ statement }) => statement).join(" "),
      thought: results.map(({ sum }) => sum).join(" "),
      state: `${retainedResults.map(({ name, count }) => `${name} has ${count}`).join(" and ") || "go on"}.`,
    };
  });
  const question = `How many ${itemName} does ${sourceEntry.name} have?`;
  return { premise, steps, question, answer: String(sourceEntry.count) };
}

const TASKS = new Map<string, { generate: typeof generateCounting; verifier: VerifierName }>([
  ["counting", { generate: generateCounting, verifier: "math" }],
  ["relay", { generate: generateRelay, verifier: "math" }],
  ["swaps", { generate: generateSwaps, verifier: "exact" }],
  ["liars", { generate: generateLiars, verifier: "exact" }],
]);

function formatQuestion({ premise, steps, question }: TaskInstance): string {
  const lines = steps.map(({ statement }, index) => `Step ${index + 1}: ${statement}`);
  return [premise, ...lines, question].join("\n");
}

function createRounds({ steps }: TaskInstance, finalState: string): DemonstrationRound[] {
  return steps.map(({ thought, state }, index) => ({
    thought: `Step ${index + 1}: ${thought}`,
    state: index === steps.length - 1 ? finalState : `After step ${index + 1}, ${state}`,
  }));
}

function selectSplit(hash: number): string {
  return SPLIT_BUCKETS[hash % SPLIT_BUCKETS.length];
}

/** Like a stored dataset, a split's problems and their order do not depend on `options.seed`. */
export function generateProblems(
  options: LoadOptions,
  split: string,
  field: RequiredField,
): Problem[] {
  const { data, difficulty } = options;
  const name = data.slice(TASK_PREFIX.length);
  const task = TASKS.get(name);
  const splitSize = Object.entries(SPLIT_SIZES).find(([key]) => key === split)?.[1];
  if (!task && data !== SAFE_TASK) {
    const taskNames = [...[...TASKS.keys()].map((key) => TASK_PREFIX + key), SAFE_TASK].join(", ");
    throw new CerlError(`Unknown task "${name}". Expected one of ${taskNames}.`);
  }
  if (splitSize === undefined) {
    const splitNames = Object.keys(SPLIT_SIZES).join(", ");
    throw new CerlError(`${data} has no split "${split}". Expected one of ${splitNames}.`);
  }
  if (field === "trace") throw new CerlError(`${data} has rounds, but no reasoning traces.`);

  const count = Math.min(options.limit ?? splitSize, MAX_PROBLEM_COUNT);
  if (!task) return generateSafeProblems(split, count, selectSplit);
  const verifier = options.verifier === "auto" ? task.verifier : options.verifier;
  const instruction = INSTRUCTIONS[verifier];
  const random = new Random(difficulty, name);
  const questions = new Set<string>();
  const problems: Problem[] = [];
  for (
    let attemptCount = 0;
    problems.length < count && attemptCount < MAX_DUPLICATE_ATTEMPTS;
    attemptCount++
  ) {
    const instance = task.generate(random, difficulty);
    const question = formatQuestion(instance);
    if (selectSplit(deriveSeed(0, question).high) !== split || questions.has(question)) continue;
    questions.add(question);
    attemptCount = 0;
    const { answer } = instance;
    problems.push({
      sourceLocation: `${data}/${split}:${problems.length + 1}`,
      messages: addInstructions([{ role: "user", content: question }], instruction, options),
      answer,
      verifier,
      rounds: createRounds(instance, formatFinalState(verifier, answer)),
      row: { question, answer },
    });
  }
  return problems;
}
