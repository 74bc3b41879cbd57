/**
 * The demo's task: three stages of arithmetic mod 10, where each stage reads two of the five
 * values of the previous stage.
 *
 *     a:5 b+3 c+2 d+3 e+1 B E g+3 h+3 i+3 j+1 F I
 *
 * Here a = 5, b = a + 3 and so on to e; f = b + e, g = f + 3 and so on to j; z = f + i.
 */
import { deriveSeed, Random } from "../common/random.js";
import type { DemonstrationRound, Problem } from "../rewards/types.js";

const MODULUS = 10;
const INCREMENTS = [1, 2, 3];
const STAGES = [["a", "b", "c", "d", "e"], ["f", "g", "h", "i", "j"], ["z"]];
const FINAL_STAGE_INDEX = STAGES.length - 1;
const GUESS_TOKEN = "?";
const REDO_TOKEN = "redo";
const FILLER = "hmm";
const MAX_FILLER_COUNT = 3;
const GUESS_PROBABILITY = 0.7;
const WARM_START_RETAIN_PROBABILITY = 0.5;
const ERASED_ROUND_COUNTS = [0, 0, 1, 2];
const HOLDOUT_MODULUS = 10;

/** The last word of the states of rounds 1 and 2. An empty state consists of only this word. */
const DEMO_MARKERS: readonly string[] = [";1", ";2"];

export const DEMO_LIMITS = { max_thought_tokens: 80, max_state_tokens: 16, max_rounds: 3 } as const;

const DIGITS = Array.from({ length: MODULUS }, (_, digit) => String(digit));
const FACTS = STAGES.map((row) => row.map((name) => DIGITS.map((value) => `${name}= ${value}`)));
const REFERENCES = STAGES.map((names) => names.map((name) => name.toUpperCase()));

/** The task's vocabulary. Its text consists of these words, separated by single spaces. */
export const DEMO_WORDS: readonly string[] = [
  ...DIGITS,
  ...DIGITS.map((digit) => `a:${digit}`),
  ...STAGES.flatMap((names) => names.slice(1)).flatMap((name) =>
    INCREMENTS.map((increment) => `${name}+${increment}`),
  ),
  ...REFERENCES.slice(0, FINAL_STAGE_INDEX).flat(),
  ...STAGES.flat().map((name) => `${name}=`),
  ...DEMO_MARKERS,
  GUESS_TOKEN,
  REDO_TOKEN,
  FILLER,
];

type DemoSplit = "train" | "test";

interface ProblemSpec {
  start: number;
  /** Per stage, the difference between each value and its predecessor. */
  increments: number[][];
  /** Per stage, the indices of the previous stage's values that sum to its first value. */
  references: number[][];
}

/** Indexed by [stage][index]: the value if it is in the context, otherwise undefined. */
type ValueTable = (number | undefined)[][];

function sampleIndices(random: Random, count: number): number[] {
  const firstIndex = random.nextInt(count);
  const secondIndex = (firstIndex + 1 + random.nextInt(count - 1)) % count;
  return firstIndex < secondIndex ? [firstIndex, secondIndex] : [secondIndex, firstIndex];
}

function sampleProblemSpec(random: Random, split: DemoSplit): ProblemSpec {
  for (;;) {
    const start = random.nextInt(MODULUS);
    const increments = STAGES.map((names) => names.slice(1).map(() => random.pick(INCREMENTS)));
    const constants = increments.flat().reduce((number, digit) => number * MODULUS + digit, start);
    const isHeldOut = deriveSeed(constants, 0).high % HOLDOUT_MODULUS === 0;
    if (isHeldOut !== (split === "test")) continue;
    const references = STAGES.map((_, stageIndex) =>
      stageIndex === 0 ? [] : sampleIndices(random, STAGES[stageIndex - 1].length),
    );
    return { start, increments, references };
  }
}

function computeStage(
  spec: ProblemSpec,
  stageIndex: number,
  readValue: (index: number) => number,
): number[] {
  let value = stageIndex === 0 ? spec.start : 0;
  for (const index of spec.references[stageIndex]) value += readValue(index);
  const values = [value % MODULUS];
  for (const increment of spec.increments[stageIndex]) {
    value += increment;
    values.push(value % MODULUS);
  }
  return values;
}

function createProblem(spec: ProblemSpec, sourceLocation: string): Problem {
  const words = [`a:${spec.start}`];
  let values: number[] = [];
  STAGES.forEach((names, stageIndex) => {
    for (const index of spec.references[stageIndex]) words.push(REFERENCES[stageIndex - 1][index]);
    const increments = spec.increments[stageIndex];
    words.push(...increments.map((increment, index) => `${names[index + 1]}+${increment}`));
    values = computeStage(spec, stageIndex, (index) => values[index]);
  });
  const prompt = words.join(" ");
  const answer = FACTS[FINAL_STAGE_INDEX][0][values[0]];
  const messages = [{ role: "user" as const, content: prompt }];
  return { sourceLocation, messages, answer, verifier: "exact", row: { prompt, answer } };
}

/** Generates the thought of `stageIndex`, and stores each stage that it computes in `visible`. */
function emitThought(
  spec: ProblemSpec,
  stageIndex: number,
  visible: ValueTable,
  random: Random,
): string {
  const words: string[] = [];
  const shouldGuess = random.nextFloat() < GUESS_PROBABILITY;
  const readValue = (sourceStage: number, index: number): number => {
    words.push(REFERENCES[sourceStage][index]);
    if (visible[sourceStage][index] === undefined) {
      words.push(shouldGuess ? GUESS_TOKEN : REDO_TOKEN);
      if (!shouldGuess) emitStage(sourceStage);
    }
    const value = visible[sourceStage][index] ?? random.nextInt(MODULUS);
    words.push(FACTS[sourceStage][index][value]);
    return value;
  };
  const emitStage = (currentStage: number): void => {
    const values = computeStage(spec, currentStage, (index) => readValue(currentStage - 1, index));
    words.push(...values.map((value, index) => FACTS[currentStage][index][value]));
    visible[currentStage] = values;
  };
  emitStage(stageIndex);
  for (let count = random.nextInt(MAX_FILLER_COUNT + 1); count > 0; count--) words.push(FILLER);
  return words.join(" ");
}

function generateRounds(
  spec: ProblemSpec,
  erasedCount: number,
  retainProbability: number,
  random: Random,
): DemonstrationRound[] {
  let visibleValues: ValueTable = STAGES.map(() => []);
  return STAGES.map((_, stage) => {
    const valuesWithThought = [...visibleValues];
    const thought = emitThought(spec, stage, valuesWithThought, random);
    const retained = valuesWithThought[stage].map((value) =>
      stage === FINAL_STAGE_INDEX || random.nextFloat() < retainProbability ? value : undefined,
    );
    const words = retained.flatMap((value, index) =>
      value === undefined ? [] : [FACTS[stage][index][value]],
    );
    if (stage < FINAL_STAGE_INDEX) words.push(DEMO_MARKERS[stage]);
    visibleValues = stage < erasedCount ? visibleValues.with(stage, retained) : valuesWithThought;
    return { thought, state: words.join(" ") };
  });
}

function createExamples(label: string, retainRate: number, count: number, seed: number): Problem[] {
  const random = new Random(seed, "demo", label);
  return Array.from({ length: count }, (_, index) => {
    const spec = sampleProblemSpec(random, "train");
    const problem = createProblem(spec, `demo/${label}:${index + 1}`);
    problem.erasedRounds = random.pick(ERASED_ROUND_COUNTS);
    problem.rounds = generateRounds(spec, problem.erasedRounds, retainRate, random);
    return problem;
  });
}

/** No sequence of constants occurs in both splits, for any `seed`. */
export function generateDemoProblems(split: DemoSplit, count: number, seed: number): Problem[] {
  const random = new Random(seed, "demo", split);
  return Array.from({ length: count }, (_, index) =>
    createProblem(sampleProblemSpec(random, split), `demo/${split}:${index + 1}`),
  );
}

/** Each state has a random subset of the values. A guess may be incorrect by design. */
export function generateWarmStartExamples(count: number, seed: number): Problem[] {
  return createExamples("warm-start", WARM_START_RETAIN_PROBABILITY, count, seed);
}

/** Each state lists all values of its stage. */
export function generateLongAnswerExamples(count: number, seed: number): Problem[] {
  return createExamples("long-answer", 1, count, seed);
}
