import { readdir } from "node:fs/promises";
import { join } from "node:path";
import test from "ava";
import { startMockHub } from "../hub/mock-hub.js";
import { formatAnswerRow, loadData } from "./helpers.js";

test.serial("a hub dataset downloads only the selected split, and reloads offline", async (t) => {
  const hub = await startMockHub(t, {
    "README.md": "A card",
    "main/train.jsonl": formatAnswerRow(1),
    "main/test.jsonl": formatAnswerRow(2),
    "socratic/test.jsonl": formatAnswerRow(3),
  });
  const expected = [{ sourceLocation: "main/test.jsonl:1", answer: "2" }];
  t.like(await loadData("owner/sums", { split: "test" }), expected);
  t.is(hub.downloads.map(({ path }) => path).join(), "main/test.jsonl");
  t.true(hub.requests.every(({ url }) => url.includes("/datasets/owner/sums/")));

  process.env.HF_HUB_OFFLINE = "1";
  t.like(await loadData("owner/sums", { split: "test" }), expected);
  const snapshots = join(hub.home, "hub", "datasets--owner--sums", "snapshots");
  const [snapshot] = await readdir(snapshots);
  t.like(await loadData(join(snapshots, snapshot), { split: "test" }), expected);
});

test.serial("a hub dataset with several subsets throws unless subset is set", async (t) => {
  const formatTable = (answer) => `question,answer\nWhich?,${answer}\n`;
  await startMockHub(t, {
    "quiz_diamond.csv": formatTable(1),
    "quiz_extended.csv": formatTable(2),
  });
  const message = /subsets quiz_diamond, quiz_extended. Specify --subset/;
  await t.throwsAsync(loadData("owner/quiz"), { name: "CerlError", message });
  t.like(await loadData("owner/quiz", { subset: "diamond", split: "test" }), [{ answer: "1" }]);
});
