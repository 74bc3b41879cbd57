import { execFile } from "node:child_process";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { ScalarLog } from "../../dist/lib/train/tensorboard.js";
import { createTempDirectory } from "../support/cli.js";

const PEER = join(import.meta.dirname, "tensorboard-peer.py");

async function readScalars(directory) {
  const { stdout } = await promisify(execFile)(process.env.PYTHON ?? "python3", [PEER, directory]);
  return JSON.parse(stdout);
}

test("TensorBoard reads every number, and a resumed run replaces the steps it repeats", async (t) => {
  const directory = await createTempDirectory(t);
  const first = await ScalarLog.open(directory, 1);
  for (const step of [1, 2, 3]) first.append(step, { step, loss: -step / 4, kl: null });
  const resumed = await ScalarLog.open(directory, 2);
  resumed.append(2, { loss: 8 });
  resumed.append(2 ** 33, { größe: 0.5, verdict: "holds" }, "eval/");
  t.deepEqual(await readScalars(directory), {
    loss: [
      [1, -0.25],
      [2, 8],
    ],
    "eval/größe": [[2 ** 33, 0.5]],
  });
});

test("TensorBoard rejects a record with a wrong checksum", async (t) => {
  const directory = await createTempDirectory(t);
  const log = await ScalarLog.open(directory, 1);
  for (const step of [1, 2]) log.append(step, { loss: step });
  const bytes = await readFile(log.path);
  bytes[bytes.length - 1] ^= 1;
  await writeFile(log.path, bytes);
  t.deepEqual(await readScalars(directory), { loss: [[1, 1]] });
});
