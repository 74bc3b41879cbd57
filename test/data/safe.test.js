import { join } from "node:path";
import test from "ava";
import { encodeDemonstration } from "../../dist/lib/algorithms/sft.js";
import { loadProblems } from "../../dist/lib/data/load.js";
import { getTokenIds } from "../../dist/lib/engine/context.js";
import { SAFE_VOCABULARY, writeTinyModel } from "../../dist/lib/index.js";
import { openModel } from "../../dist/lib/models/open.js";
import { dataOptions } from "../../dist/lib/options/data.js";
import { parseOptions } from "../../dist/lib/options/parse.js";
import { createTempDirectory } from "../support/cli.js";

const loadSplit = (split, limit) =>
  loadProblems(parseOptions(dataOptions, { data: "task:safe", split, limit }), "rounds");

function runEpisode(problem, ...turns) {
  const safe = problem.environment.fork();
  const responses = turns.map((calls) => safe.respond({ text: "", calls }));
  return { responses, isOpen: safe.score() };
}

test("the score is true only for the tool calls that the prompt specifies", async (t) => {
  for (const problem of await loadSplit("test", 50)) {
    const words = problem.row.prompt.split(" ");
    const sumPrefix = (count) =>
      words.slice(0, count).reduce((sum, word) => sum + Number(word[2]), 0);
    const callDial = (delta) => [
      { name: "dial", arguments: `{"to": ${(sumPrefix(5) + delta) % 10}}` },
    ];
    const code = sumPrefix(" ABCD".indexOf(words[5])) + problem.row.offset;
    const callOpen = (delta) => [{ name: "open", arguments: `{"code": ${(code + delta) % 10}}` }];
    const responses = [[{ role: "tool", content: `+${problem.row.offset}` }], []];
    t.deepEqual(runEpisode(problem, callDial(0), callOpen(0)), { responses, isOpen: true });
    t.false(runEpisode(problem, callDial(0), callOpen(1)).isOpen);
    t.false(runEpisode(problem, callDial(0), [...callOpen(1), ...callOpen(0)]).isOpen);
    t.false(runEpisode(problem, callDial(1), callOpen(0)).isOpen);
    t.false(runEpisode(problem, callOpen(0)).isOpen);
  }
});

test("demonstrations succeed unless they guess, and guess only after erasure", async (t) => {
  const problems = await loadSplit("train", 200);
  const guesses = problems.filter(({ rounds }) => rounds[1].thought.includes("?"));
  t.true(guesses.length > 20 && guesses.every(({ erasedRounds }) => erasedRounds === 1));
  for (const problem of problems.filter((candidate) => !guesses.includes(candidate))) {
    t.true(runEpisode(problem, ...problem.rounds.map(({ tool_calls }) => tool_calls)).isOpen);
  }
});

test("the train and test splits have disjoint value sequences", async (t) => {
  const getSequence = ({ row }) => row.prompt.slice(0, -2);
  const heldOut = new Set((await loadSplit("test", 300)).map(getSequence));
  t.false((await loadSplit("train", 2000)).some((problem) => heldOut.has(getSequence(problem))));
});

test("SAFE_VOCABULARY encodes every episode without <unk>", async (t) => {
  const directory = join(await createTempDirectory(t), "model");
  await writeTinyModel(directory, SAFE_VOCABULARY);
  const model = await openModel(directory);
  for (const problem of await loadSplit("train", 100)) {
    const { context, ids } = (await encodeDemonstration(model, problem, "sft")).at(-1);
    t.false([...getTokenIds(context), ...ids].includes(model.tokenizer.tokenToId("<unk>")));
  }
});
