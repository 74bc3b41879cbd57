import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import test from "ava";
import { createObjective } from "../../dist/lib/algorithms/registry.js";
import { encodeDemonstration } from "../../dist/lib/algorithms/sft.js";
import { deriveSeed } from "../../dist/lib/common/random.js";
import { loadProblems, serializeProblem } from "../../dist/lib/data/load.js";
import { getTokenIds } from "../../dist/lib/engine/context.js";
import { EngineCore } from "../../dist/lib/engine/engine-core.js";
import { Scheduler } from "../../dist/lib/engine/scheduler.js";
import { evaluatePaths, sampleBranch } from "../../dist/lib/eval/paths.js";
import { evaluate, train } from "../../dist/lib/index.js";
import { dataOptions } from "../../dist/lib/options/data.js";
import { parseOptions } from "../../dist/lib/options/parse.js";
import { parseTrainOptions } from "../../dist/lib/options/train.js";
import { encodePrompt } from "../../dist/lib/rollout/prompt.js";
import { RoundSampler } from "../../dist/lib/rollout/sampler.js";
import { createRoundSettings } from "../../dist/lib/rollout/settings.js";
import {
  ADD,
  createFakeEngine,
  END,
  ENGINE,
  formatCall,
  openWithTemplate,
  saveTinyModel,
} from "../api/models.js";
import { createUserMessages, expectedError } from "../models/directories.js";
import { createTempDirectory, readLines } from "../support/cli.js";
import { createContext, createRequest } from "../support/engine.js";

const SEED = deriveSeed(0);
const OPTIONS = parseTrainOptions({ model: "-", data: "-", output_dir: "-", max_rounds: 4 });
const formatAddCall = (a) => formatCall("add", `{"a": ${a}}`);
const formatToolResult = (total) =>
  `${END}\n<|im_start|>tool\n${total}${END}\n<|im_start|>assistant\n`;

/** Sums the arguments of `add` calls. Scores true if the total is 3. */
function createCounter(total = 0) {
  return {
    tools: [ADD],
    respond: ({ calls }) =>
      calls.map((call) => {
        total += JSON.parse(call.arguments).a;
        return { role: "tool", content: String(total) };
      }),
    fork: () => createCounter(total),
    score: () => total === 3,
  };
}

/** Scripts add(1), add(2) and a final answer. Every thought also contains a call. */
function scriptTwoCalls(context) {
  if (context.endsWith("<think>")) return `${formatAddCall(100)}</think>`;
  return (
    [`note\n${formatAddCall(1)}`, formatAddCall(2), "done"][
      context.split("<|im_start|>tool").length - 1
    ] + END
  );
}

async function createEpisode(t, script, environment = createCounter()) {
  const model = await openWithTemplate(t);
  const engine = createFakeEngine(model, script);
  const problem = { sourceLocation: "episode", messages: createUserMessages("Go"), environment };
  const prompt = await encodePrompt(model, problem);
  const sampler = new RoundSampler(
    engine,
    await createRoundSettings(model, OPTIONS, "always"),
    prompt,
  );
  const decodeAfterPrompt = (ids) => model.tokenizer.decode(ids.slice(prompt.context.length));
  const decodeRequests = () => Promise.all(engine.requests.map(decodeAfterPrompt));
  return { model, problem, sampler, decodeAfterPrompt, decodeRequests, seed: SEED, group: "" };
}

test("states and results persist across turns, and thoughts and their calls do not", async (t) => {
  const { sampler, decodeRequests, problem } = await createEpisode(t, scriptTwoCalls);
  const { rounds, finish } = await sampler.follow(sampler.start(true), SEED);
  t.is(
    (await decodeRequests())[4],
    `note\n${formatAddCall(1)}${formatToolResult(1)}${formatAddCall(2)}${formatToolResult(3)}<think>`,
  );
  t.deepEqual([finish, rounds[2].state.environment.score()], ["stop", true]);
  t.false(problem.environment.score());
});

test("a call in an earlier state of a turn is run when the turn ends", async (t) => {
  const script = [
    "</think>",
    `${formatAddCall(1)}<think>`,
    "</think>",
    formatAddCall(2) + END,
    "</think>",
    END,
  ];
  const { sampler } = await createEpisode(t, script);
  const { rounds } = await sampler.follow(sampler.start(true), SEED);
  t.deepEqual(
    rounds[1].state.turn.messages.map(({ content }) => content),
    ["1", "3"],
  );
});

test("CERL and GRPO score episodes in forked environments, and mask tool results", async (t) => {
  const task = await createEpisode(t, scriptTwoCalls);
  const runObjective = async (overrides) => {
    const objective = createObjective({ ...OPTIONS, num_generations: 2, ...overrides });
    const group = await objective.sampleGroup({ ...task, grader: {}, groupId: "g" });
    return { ...group, samples: objective.computeAdvantages(group) };
  };
  const cerl = await runObjective({ max_branch_round: 2, curriculum_steps: 0 });
  t.deepEqual(cerl.metricValues.branch_round, [2]);
  const grpo = await runObjective({ method: "grpo" });
  t.deepEqual(
    [...cerl.grades, ...grpo.grades].map(({ score }) => score),
    Array(10).fill(1),
  );
  t.is(
    await task.decodeAfterPrompt(getTokenIds(cerl.samples[0].context)),
    `note\n${formatAddCall(1)}${formatToolResult(1)}`,
  );
  const { tokenizer } = task.model;
  for (const { ids } of [...cerl.samples, ...grpo.samples]) {
    t.false(ids.includes(tokenizer.tokenToId("<|im_start|>")));
  }
});

test("evaluation paths branch after the first turn, and skip retains its call and result", async (t) => {
  const script = (context) =>
    context.endsWith("</think>") && !context.includes("first")
      ? "first<think>"
      : scriptTwoCalls(context);
  const { sampler, problem, decodeRequests } = await createEpisode(t, script);
  const branch = await sampleBranch(sampler, 1, SEED);
  const { full, erased, skip } = await evaluatePaths(branch, problem, undefined, undefined);
  t.deepEqual([branch.path.round, full.score, erased.score, skip.score], [2, 1, 1, 1]);
  const contexts = await decodeRequests();
  for (const retained of [`<think>${formatAddCall(100)}</think>note\n`, "note\n", ""]) {
    t.true(
      contexts.includes(`first${retained}${formatAddCall(1)}${formatToolResult(1)}<think>`),
      retained,
    );
  }
});

test("a demonstration episode is trained in the same contexts as its rollout", async (t) => {
  const { model, problem, sampler } = await createEpisode(t, scriptTwoCalls);
  const sampled = await sampler.follow(sampler.start(true), SEED);
  const createRound = (state, a, total) => ({
    thought: formatAddCall(100),
    state,
    tool_calls: [{ name: "add", arguments: `{"a":${a}}` }],
    response: [{ role: "tool", content: total }],
  });
  const rounds = [
    createRound("note", 1, "1"),
    createRound("", 2, "3"),
    { thought: formatAddCall(100), state: "done" },
  ];
  const data = join(await createTempDirectory(t), "episodes.jsonl");
  await writeFile(data, JSON.stringify(serializeProblem({ ...problem, rounds })));
  const [loaded] = await loadProblems(parseOptions(dataOptions, { data }), "rounds");
  const samples = await encodeDemonstration(model, loaded, "sft");
  const spans = sampled.rounds.flatMap(({ thought, state }) => [thought, state]);
  t.deepEqual(
    samples.slice(0, spans.length).map(({ context, ids }) => [getTokenIds(context), ids]),
    spans.map(({ context, actions }) => [getTokenIds(context), actions]),
  );
});

test("a response that is not a list of messages throws", async (t) => {
  const environment = { respond: () => "3", fork: () => environment };
  const { sampler } = await createEpisode(t, scriptTwoCalls, environment);
  await t.throwsAsync(
    sampler.follow(sampler.start(true), SEED),
    expectedError(/environment's response/),
  );
});

test("the engine runs no step while it waits for an environment, unless that is aborted", async (t) => {
  const attention = { itemRows: 1, items: 1, minSharedTokens: 1, maxUnsplitPages: 1 };
  const limits = { pages: 4, maxNumBatchedTokens: 8, maxNumSeqs: 1, contextLength: 64, attention };
  const runner = { executeModel: async () => ({ sampledTokenIds: [[1]], logprobs: [[0]] }) };
  const [blocked, control] = [0, 1].map(
    () => new EngineCore(new Scheduler(limits), runner, "fake"),
  );
  const controller = new AbortController();
  const waiting = blocked.queue.waitFor(new Promise(() => undefined), controller.signal);
  const sample = blocked.addRequest(createRequest(createContext([1])));
  // Both loops step once per event loop iteration, so `blocked` could have run 8 steps by now.
  await control.addRequest(createRequest(createContext([1])));
  t.is(blocked.scheduler.counts.sampledTokens, 0);
  controller.abort(new Error("aborted"));
  await t.throwsAsync(waiting, { message: "aborted" });
  t.is((await sample).ids.length, 8);
});

test("train and evaluate create an environment per row, whose latency has no effect", async (t) => {
  const directory = await createTempDirectory(t);
  const data = join(directory, "rows.jsonl");
  await writeFile(data, '{"prompt": "w1", "reply": "w2"}\n{"prompt": "w3", "reply": "w4"}\n');
  const limits = { max_thought_tokens: 0, max_state_tokens: 1, max_rounds: 2 };
  const commonOptions = { data, ...ENGINE, ...limits };
  const rounds = [{ thought: "", state: "" }];
  const examples = join(directory, "examples.jsonl");
  const turns = [{ ...rounds[0], response: createUserMessages("w2") }, rounds[0]];
  await writeFile(examples, JSON.stringify({ prompt: "w1", rounds: turns }));
  const sft = {
    ...commonOptions,
    method: "sft",
    data: examples,
    max_steps: 30,
    learning_rate: 0.05,
  };
  const sftResult = await train({
    ...sft,
    model: await saveTinyModel(t),
    output_dir: join(directory, "sft"),
  });

  const createEnvironment = (row, getDelayMs, turn = 0) => ({
    async respond() {
      await setTimeout(getDelayMs());
      return ++turn === 1 ? createUserMessages(row.reply) : [];
    },
    fork: () => createEnvironment(row, getDelayMs, turn),
    score: () => turn / 4,
  });
  const trainWithDelay = async (name, getDelayMs) => {
    const options = {
      ...commonOptions,
      model: sftResult.checkpoint,
      output_dir: join(directory, name),
    };
    await train(
      { ...options, max_steps: 2, save_rollouts: true },
      { environment: (row) => createEnvironment(row, getDelayMs) },
    );
    return readLines(join(directory, name, "rollouts.jsonl"));
  };
  let callCount = 0;
  const expected = await trainWithDelay("immediate", () => 0);
  t.deepEqual(await trainWithDelay("slow", () => (callCount++ * 7) % 10), expected);
  t.true(expected.some(({ reward }) => reward === 0.5));
  const environment = (row) => createEnvironment(row, () => 0);
  const result = await evaluate(
    { ...commonOptions, model: sftResult.checkpoint, temperature: 0 },
    { environment },
  );
  t.is(result.acc_erased.value, 0.5);
});
