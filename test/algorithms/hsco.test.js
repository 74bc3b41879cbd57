import test from "ava";
import { assignCredit, standardizeRewards } from "../../dist/lib/algorithms/hsco.js";
import { assertClose } from "../support/numbers.js";

const SHAPE = {
  rule: "default",
  lengthPenalty: 0.1,
  lengthScale: 10,
  postponementPenalty: 0.3,
  postponementScale: 20,
  postponementReference: "full",
  failurePenalty: 0,
};

function createState(tokens, ...results) {
  const createResult = ([score, laterThoughtTokens]) => ({ score, laterThoughtTokens });
  return { tokens, continuations: results.map(createResult) };
}

const THOUGHTS = [
  {
    fullThoughtTokens: 30,
    states: [createState(4, [1, 20], [1, 40]), createState(25, [1, 90], [0, 5])],
  },
  {
    fullThoughtTokens: 10,
    states: [createState(2, [0, 10], [0, 10]), createState(6, [1, 15], [null, 15])],
  },
  { fullThoughtTokens: 0, states: [] },
];

const getRewards = (credits) => credits.map((credit) => credit.reward);
const getStateRewards = (credits) => credits.flatMap(({ states }) => getRewards(states));
const getAdvantages = (credits) => credits.map((credit) => credit.advantage);

test("thought and state rewards and advantages equal the precomputed values", (t) => {
  const credits = assignCredit(THOUGHTS, SHAPE);
  // (0.96 + 0.81) / 2 and (0.6 + 0) / 2; then 0, and 1 - 0.06 - 0.075 excluding the null score.
  assertClose(t, getStateRewards(credits), [0.885, 0.3, 0, 0.865], 1e-12);
  assertClose(t, getRewards(credits), [0.5925, 0.4325, 0], 1e-12);
  assertClose(t, getAdvantages(credits[0].states), [0.2925 / 0.2926, -0.2925 / 0.2926], 1e-12);
  assertClose(t, getAdvantages(credits), [1.00191, 0.36282, -1.36473], 1e-4);
});

test("rule paper uses sibling lengths, the shortest success and thought accuracy", (t) => {
  const shape = { ...SHAPE, rule: "paper", postponementReference: "shortest", failurePenalty: 1 };
  const credits = assignCredit(THOUGHTS, shape);
  // The shortest success has 15 tokens: (0.925 + 0.7) / 2, (0.6 - 1) / 2, -1 and 0.9.
  assertClose(t, getStateRewards(credits), [0.8125, -0.2, -1, 0.9], 1e-12);
  t.deepEqual(getRewards(credits), [0.75, 0.5, -1]);
});

test("a success with the maximum penalties ranks above a failure", (t) => {
  const states = [createState(1e6, [1, 1e6]), createState(0, [0, 0])];
  const [credit] = assignCredit([{ fullThoughtTokens: 0, states }], SHAPE);
  t.true(credit.states[0].advantage > 0);
});

test("equal rewards and a group of one have advantages of exactly 0", (t) => {
  t.deepEqual(getAdvantages(standardizeRewards(Array(8).fill(0.35))), Array(8).fill(0));
  t.deepEqual(getAdvantages(standardizeRewards([0.7])), [0]);
});

test("an unscored sample has a null advantage and does not affect other samples", (t) => {
  const [high, low] = getAdvantages(standardizeRewards([1, 0]));
  t.deepEqual(getAdvantages(standardizeRewards([1, null, 0])), [high, null, low]);
  t.deepEqual(getAdvantages(standardizeRewards([null, null])), [null, null]);
});
