import { execFile, execFileSync } from "node:child_process";
import { once } from "node:events";
import { createReadStream } from "node:fs";
import { join } from "node:path";
import { mock } from "node:test";
import { promisify } from "node:util";
import test from "ava";
import { gradeFile } from "../../dist/lib/eval/grade-file.js";
import { Stopwatch } from "../../dist/lib/rewards/runners/stopwatch.js";
import { createProblem, openTestGrader, rewardDefaults, writeTempFile } from "../data/helpers.js";
import { createTempDirectory, formatJsonLines } from "../support/cli.js";

const TIMED_OUT = { score: null, extracted: null, timedOut: true };
/** No test reaches this `reward_timeout` in real time; only a mocked clock does. */
const TIMEOUT_SECONDS = 3600;
const LONG_TIMEOUT = { reward_timeout: TIMEOUT_SECONDS, reward_concurrency: 1 };
const PROBLEM = createProblem("8");

async function computeScores(grader, completions) {
  const grades = await Promise.all(completions.map((text) => grader.grade(PROBLEM, text)));
  return grades.map((grade) => (grade.timedOut ? "timed out" : grade.score));
}

/** Returns `expireJob(index)`, which advances the clock past the timeout while that job runs. */
function mockWorkerClock(t) {
  const { getOverdueIndex } = Stopwatch.prototype;
  const getTime = process.hrtime.bigint;
  let expiringIndex = -1;
  mock.method(Stopwatch.prototype, "getOverdueIndex", function (timeoutSeconds) {
    const offset = getOverdueIndex.call(this, 0) === expiringIndex ? TIMEOUT_SECONDS : 0;
    mock.method(process.hrtime, "bigint", () => getTime() + BigInt(offset * 1e9), { times: 1 });
    const index = getOverdueIndex.call(this, timeoutSeconds);
    if (index !== undefined) expiringIndex = -1;
    return index;
  });
  t.teardown(() => mock.reset());
  return (index) => {
    expiringIndex = index;
  };
}

/** The command's child writes its PID to a FIFO, so `childOutput` ends when the child exits. */
async function openHangingGrader(t) {
  t.timeout(120_000);
  const fifo = join(await createTempDirectory(t), "pid");
  execFileSync("mkfifo", [fifo]);
  const reward_command = `sh -c 'echo $$; exec sleep 600' > "${fifo}" & wait`;
  const grader = await openTestGrader(t, { ...LONG_TIMEOUT, reward_command });
  return { grader, childOutput: createReadStream(fifo, "utf8") };
}

test("each of many concurrent calls resolves to the grade of its completion", async (t) => {
  const grader = await openTestGrader(t, { reward_concurrency: 2 });
  const texts = Array.from({ length: 1500 }, (_, index) => String(index % 11));
  const grades = await Promise.all(texts.map((text) => grader.grade(PROBLEM, text)));
  const createGrade = (text) => ({ score: +(text === "8"), extracted: text, timedOut: false });
  t.deepEqual(grades, texts.map(createGrade));
});

test("a power tower and 10,000 unclosed braces score 0, and later samples are graded", async (t) => {
  const grader = await openTestGrader(t, LONG_TIMEOUT);
  const braces = "{".repeat(10_000);
  const degenerate = ["7^{7^{7^{7}}}", braces, `\\boxed${braces}`, "\\boxed{".repeat(10_000)];
  t.deepEqual(await computeScores(grader, ["8", ...degenerate, "2^3"]), [1, 0, 0, 0, 0, 1]);
});

test.serial("a verifier timeout affects only one sample of the batch", async (t) => {
  const grader = await openTestGrader(t, LONG_TIMEOUT);
  const expireJob = mockWorkerClock(t);
  expireJob(1);
  const slow = "(99999!)".repeat(60);
  t.deepEqual(await computeScores(grader, ["8", `\\boxed{${slow}}`, "7", "8.0"]), [
    1,
    "timed out",
    0,
    1,
  ]);
});

test("grading a problem without an answer throws", async (t) => {
  const grader = await openTestGrader(t);
  const message = /rows.jsonl:7.*no answer/;
  await t.throwsAsync(grader.grade(createProblem(undefined), "8"), { message });
});

test("a TypeScript module receives the sample without thoughts, and may abstain", async (t) => {
  const source = `
    interface Sample { completion: string; prompt: string; answer: string; row: { level: number } }
    export default async ({ completion, prompt, answer, row }: Sample): Promise<unknown> => {
      if (completion === "pass") return null;
      return completion === prompt ? 1 / row.level : completion === answer;
    };`;
  const grader = await openTestGrader(t, { reward: await writeTempFile(t, "reward.ts", source) });
  const texts = ["<think>5</think>8", "7", "pass", "How many?"];
  t.deepEqual(await computeScores(grader, texts), [1, 0, null, 0.5]);
});

test.serial("a module with an infinite loop or an unresolved promise times out", async (t) => {
  const source = `export function reward({ completion }) {
    if (completion !== "8") new BroadcastChannel("hung").postMessage(completion);
    while (completion === "loop");
    return completion === "wait" ? new Promise(() => {}) : 1;
  }`;
  const reward = await writeTempFile(t, "reward.mjs", source);
  const grader = await openTestGrader(t, { ...LONG_TIMEOUT, reward });
  const expireJob = mockWorkerClock(t);
  new BroadcastChannel("hung").unref().onmessage = () => expireJob(0);
  t.deepEqual(await computeScores(grader, ["loop", "8", "wait", "8"]), [
    "timed out",
    1,
    "timed out",
    1,
  ]);
});

test("a module failure throws an error with the module, row and cause", async (t) => {
  const source = `module.exports = ({ completion }) => {
    if (completion === "throw") throw new Error("missing");
    if (completion === "exit") process.exit(3);
    return { nan: NaN, big: 2, text: "1", fine: 1 }[completion];
  };`;
  const grader = await openTestGrader(t, { reward: await writeTempFile(t, "reward.cjs", source) });
  const causes = { throw: "missing", exit: "code 3", nan: "NaN", big: "got 2", no: "undefined" };
  for (const [completion, cause] of Object.entries(causes)) {
    const message = new RegExp(`reward.cjs failed on rows.jsonl:7: .*${cause}`);
    await t.throwsAsync(grader.grade(PROBLEM, completion), { name: "CerlError", message });
  }
  t.deepEqual(await computeScores(grader, ["fine"]), [1]);
});

test("openGrader throws if the module cannot be loaded", async (t) => {
  const assertLoadError = (reward, message) =>
    t.throwsAsync(openTestGrader(t, { reward }), { name: "CerlError", message });
  await assertLoadError("absent.js", /Cannot load the reward absent.js: .*no such file/);
  const writeModule = (source) => writeTempFile(t, "reward.mjs", source);
  await assertLoadError(await writeModule("export const x = 1;"), /must export a function/);
  await assertLoadError(await writeModule("export default (;"), /Cannot load the reward/);
  await t.throwsAsync(openTestGrader(t, { reward: "a.js", reward_command: "b" }), {
    message: /only one/,
  });
});

test("a command reads the sample from stdin, and its last output line is the score", async (t) => {
  const source = `const sample = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
    console.log("log"); console.log(sample.completion);`;
  const reward_command = `"${process.execPath}" "${await writeTempFile(t, "reward.cjs", source)}"`;
  const grader = await openTestGrader(t, { reward_command, reward_concurrency: 2 });
  const texts = ["0.25", "True", "null", '{"score": 0}'];
  t.deepEqual(await computeScores(grader, texts), [0.25, 1, null, 0]);
  await t.throwsAsync(grader.grade(PROBLEM, "$(echo 1)"), { message: /got '\$\(echo 1\)'/ });
});

test("a failed command throws an error with its exit code and stderr", async (t) => {
  const grader = await openTestGrader(t, { reward_command: "echo broken >&2; exit 4" });
  const message = /failed on rows.jsonl:7: .*exit code 4. broken/;
  await t.throwsAsync(grader.grade(PROBLEM, "x".repeat(300_000)), { name: "CerlError", message });
});

test.serial("a command timeout kills the command's child process", async (t) => {
  const timer = new AbortController();
  const timeout = mock.method(AbortSignal, "timeout", () => timer.signal, { times: 1 });
  const { grader, childOutput } = await openHangingGrader(t);
  const grade = grader.grade(PROBLEM, "8");
  const [pid] = await once(childOutput, "data");
  t.true(process.kill(Number(pid), 0));
  t.deepEqual(timeout.mock.calls[0].arguments, [TIMEOUT_SECONDS * 1000]);
  timer.abort();
  await once(childOutput, "end");
  t.deepEqual(await grade, TIMED_OUT);
});

test("a reward function may resolve, time out or throw", async (t) => {
  const rewardFunction = ({ completion }) => {
    if (completion === "throw") throw new Error("oops");
    return completion === "wait" ? new Promise(() => {}) : Promise.resolve(completion === "8");
  };
  const grader = await openTestGrader(t, { rewardFunction, reward_timeout: 0.05 });
  t.deepEqual(await computeScores(grader, ["8", "wait", "7"]), [1, "timed out", 0]);
  await t.throwsAsync(grader.grade(PROBLEM, "throw"), { name: "CerlError", message: /oops/ });
});

test("close rejects running, queued and later calls", async (t) => {
  const { grader, childOutput } = await openHangingGrader(t);
  const rejections = ["7", "8"].map((text) =>
    t.throwsAsync(grader.grade(PROBLEM, text), { message: /closed/ }),
  );
  await once(childOutput, "data");
  await grader.close();
  await Promise.all(rejections);
  await t.throwsAsync(grader.grade(PROBLEM, "8"), { message: /closed/ });
});

test("an open grader does not block exit, and reward logs are not written to stdout", async (t) => {
  const source =
    'export default () => { console.log("log"); setInterval(() => {}, 99); return 1; };';
  const options = { ...rewardDefaults, reward: await writeTempFile(t, "reward.mjs", source) };
  const script = `
    import { openGrader } from "${new URL("../../dist/lib/rewards/grader.js", import.meta.url)}";
    const grader = await openGrader(${JSON.stringify(options)});
    console.log(JSON.stringify((await grader.grade(${JSON.stringify(PROBLEM)}, "8")).score));`;
  const run = promisify(execFile)(process.execPath, ["--input-type=module", "-e", script], {
    timeout: 60_000,
  });
  t.is((await run).stdout, "1\n");
});

test("gradeFile infers a verifier for each row", async (t) => {
  const rows = [
    { completion: "$12,500.", answer: 12500 },
    { completion: "27.0", answer: "3 * 9 = 27\n#### 27" },
    { completion: "A or B", answer: "A" },
    { completion: "Answer: paris", answer: "Paris" },
    { completion: "", answer: 0 },
    { completion: "<think>\\boxed{8}", answer: "8" },
    { completion: "8" },
  ];
  const data = await writeTempFile(t, "rows.jsonl", formatJsonLines(rows));
  const warnings = [];
  const onNotice = (text) => warnings.push(text);
  const graded = await gradeFile({ ...rewardDefaults, data }, { onNotice });
  const correct = graded.map((row) => row.correct);
  const extracted = graded.map((row) => row.extracted);
  t.deepEqual(correct, [true, true, false, true, false, false, null]);
  t.deepEqual(extracted, ["$12,500", "27.0", "A, B", "paris", null, null, null]);
  t.deepEqual(warnings, ["1 of 7 rows have no answer: rows.jsonl:7."]);
});

test("gradeFile throws an error that lists the columns if there is no completion", async (t) => {
  const data = await writeTempFile(t, "rows.csv", "text,answer\n8,8\n");
  const message = /rows.csv:2: no completion column among text, answer/;
  await t.throwsAsync(gradeFile({ ...rewardDefaults, data }), { message });
  const [row] = await gradeFile({ ...rewardDefaults, data, completion_column: "Text" });
  t.true(row.correct);
});
