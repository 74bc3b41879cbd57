import { existsSync } from "node:fs";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { fingerprintRows } from "../../dist/lib/common/fingerprint.js";
import { JsonlLog } from "../../dist/lib/common/jsonl-log.js";
import { lockOutputDirectory } from "../../dist/lib/common/output-directory.js";
import { redactSecrets } from "../../dist/lib/common/secrets.js";
import { createTempDirectory } from "../support/cli.js";

const JOB = {
  kind: "eval",
  options: { seed: 1, threads: 2 },
  exemptOptions: ["threads"],
  fingerprints: { data: "12" },
};

async function createJobDirectory(t) {
  const directory = await createTempDirectory(t);
  const lock = await lockOutputDirectory(directory, JOB);
  await writeFile(join(directory, "result"), "1");
  await lock.release();
  return directory;
}

test("a job resumes when only exempt options change", async (t) => {
  const options = { seed: 1, threads: 8 };
  const lock = await lockOutputDirectory(await createJobDirectory(t), { ...JOB, options });
  await lock.release();
  t.true(lock.isResumed);
});

test("locking for a different job throws with each change and releases the lock", async (t) => {
  const directory = await createJobDirectory(t);
  const changedJob = { ...JOB, options: { seed: 2 }, fingerprints: { data: "34" } };
  await t.throwsAsync(lockOutputDirectory(directory, changedJob), {
    message: /:\n {2}seed was 1 and is now 2\n {2}the content of data has changed\nTo/,
  });
  await t.throwsAsync(lockOutputDirectory(directory, { ...JOB, kind: "train" }), {
    message: /`cerl eval`/,
  });
  await (await lockOutputDirectory(directory, JOB)).release();
});

test("releasing the lock removes a new directory without results", async (t) => {
  const directory = join(await createTempDirectory(t), "new");
  await (await lockOutputDirectory(directory, JOB)).release();
  t.false(existsSync(directory));
});

test("exactly one of several concurrent lock attempts succeeds", async (t) => {
  const directory = await createTempDirectory(t);
  const attempts = await Promise.allSettled(
    [1, 2, 3, 4].map(() => lockOutputDirectory(directory, JOB)),
  );
  const acquired = attempts.filter(({ status }) => status === "fulfilled");
  t.is(acquired.length, 1);
  await acquired[0].value.release();
});

test("JsonlLog truncates an incomplete last line of any length before appending", async (t) => {
  const path = join(await createTempDirectory(t), "log.jsonl");
  await writeFile(path, `{"é":1}\n{"text":"${"x".repeat(200_000)}`);
  const log = await JsonlLog.open(path);
  log.append([{ é: 2 }]);
  await log.close();
  t.is(await readFile(path, "utf8"), '{"é":1}\n{"é":2}\n');
  t.is(log.length, 18);
});

test("fingerprintRows depends on content and order, but not on source location", async (t) => {
  const rows = [{ id: 1n, sourceLocation: "a:1" }, { id: 2n }];
  const expected = await fingerprintRows(rows);
  t.is(await fingerprintRows(rows.with(0, { id: 1n, sourceLocation: "b:1" })), expected);
  t.not(await fingerprintRows(rows.toReversed()), expected);
});

test("tokens are redacted in each supported syntax, and other text is unchanged", (t) => {
  const token = "Zx81kQ-p0aa7";
  const inputs = [
    `API_KEY=${token} judge`,
    `HF_TOKEN="${token}" judge`,
    `judge --api-key ${token}`,
    `judge --password=${token}`,
    `judge --api_key ${token}`,
    `judge -apikey "${token}"`,
    `judge --access_token ${token}`,
    `judge -H "apikey: ${token}"`,
    `judge -H X-API-Key:${token}`,
    `judge -d '{"api_key": "${token}"}'`,
    `judge -H "Authorization: Bearer ${token}"`,
    `judge -H 'x-api-key: ${token}'`,
    `https://me:${token}@judge.invalid/`,
    `https://${token}@judge.invalid/`,
    `https://judge.invalid/?access_token=${token}&n=1`,
  ];
  for (const text of inputs) t.is(redactSecrets(text), text.replace(token, "[hidden]"));
  t.is(redactSecrets(`judge hf_${"a".repeat(34)}`), "judge [hidden]");
  const plainText =
    "unknown key: learning; judge --max-tokens 1000000 owner/name@revision https://judge.invalid/a@b";
  t.is(redactSecrets(plainText), plainText);
});

test("a record containing Unicode line separators is written as one line", async (t) => {
  const path = join(await createTempDirectory(t), "log.jsonl");
  const record = { text: "a\u2028b\u2029c\\\u2028\r\n" };
  const log = await JsonlLog.open(path);
  log.append([record]);
  await log.close();
  const [line, ...rest] = (await readFile(path, "utf8")).split(/[\n\r\u2028\u2029]/);
  t.deepEqual([JSON.parse(line), rest], [record, [""]]);
});
