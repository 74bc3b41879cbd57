import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { pathToFileURL } from "node:url";
import test from "ava";
import { chromium } from "playwright-core";
import { writeReport } from "../../dist/lib/report/report.js";
import { createResult, createSample } from "../eval/samples.js";
import { writeComparison, writeEvaluation, writeRun } from "../report/directories.js";
import { createTempDirectory } from "../support/cli.js";

const BROWSERS = ["chromium", "chromium-browser", "google-chrome"];
const MARKUP =
  '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"><!--é中';

let browser;

test.before(async () => {
  const directories = process.env.PATH.split(delimiter);
  const paths = BROWSERS.flatMap((name) => directories.map((directory) => join(directory, name)));
  const executablePath = paths.find(existsSync);
  if (!executablePath) throw new Error(`None of ${BROWSERS.join(", ")} is on the PATH.`);
  browser = await chromium.launch({ executablePath });
});

test.after.always(() => browser?.close());

/** `errors` collects page errors, and every request except the report's. */
async function openReport(t, directory, settings = {}) {
  const url = pathToFileURL((await writeReport({ folders: [directory] })).output).href;
  const page = await browser.newPage(settings);
  t.teardown(() => page.close());
  const errors = [];
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("console", (message) => errors.push(message.text()));
  page.on("request", (request) => request.url() !== url && errors.push(request.url()));
  await page.goto(url);
  await page.locator(".chart svg").first().waitFor();
  return { page, faults: errors };
}

/** Every third sample is correct only on the full path. */
function createSamples(count) {
  return Array.from({ length: count }, (_, problem) =>
    createSample(problem, [1, problem % 3 === 0 ? 0 : 1], {
      branch: {
        thought: `${problem} `.repeat(100),
        state: "x".repeat(200),
        state_tokens: problem % 9,
      },
    }),
  );
}

async function createComparison(t) {
  const arms = {
    Before: createSamples(60),
    After: [createSample(0, [1, 1]), createSample(1, [1, 1])],
  };
  return writeComparison(await createTempDirectory(t), {
    title: "Title",
    notes: ["A note."],
    arms,
  });
}

const waitForStatus = (page, text) =>
  page.locator("output").getByText(text, { exact: true }).waitFor();

test.serial("every part is drawn and fits, wide and narrow, light and dark", async (t) => {
  const directory = await createComparison(t);
  const views = [
    { width: 1280, colorScheme: "light", columns: 3 },
    { width: 360, colorScheme: "dark", columns: 1 },
  ];
  for (const { width, colorScheme, columns } of views) {
    const { page, faults: errors } = await openReport(t, directory, {
      colorScheme,
      viewport: { width, height: 800 },
    });
    await waitForStatus(page, "1 to 5 of 60");
    const headings = await page.locator("h2").allTextContents();
    t.deepEqual(headings, ["Results", "Training", "Lengths", "Samples"]);
    t.true((await page.locator('#training [aria-label="line"] path').count()) >= 12);
    t.true((await page.locator('#lengths [aria-label="rect"] rect').count()) >= 12);
    const layout = await page.evaluate(() => ({
      width: document.documentElement.scrollWidth,
      red: Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]),
      lefts: [...document.querySelectorAll(".sample:first-child .path")].map(
        (element) => element.offsetLeft,
      ),
    }));
    t.is(layout.width, width);
    t.is(layout.red < 128, colorScheme === "dark");
    t.is(new Set(layout.lefts).size, columns);
    t.deepEqual(errors, []);
  }
});

test.serial("samples are filtered and paged, with the erased thought dimmed", async (t) => {
  const { page } = await openReport(t, await createComparison(t));
  await page.getByLabel("Show").selectOption("Full right, erased wrong (20)");
  await page.getByRole("button", { name: "Next" }).click();
  await waitForStatus(page, "6 to 10 of 20");
  const card = page.locator(".sample").first();
  t.is(await card.locator(".prompt").textContent(), "question 15");
  t.deepEqual(await card.locator(".badge").allTextContents(), ["right", "wrong", "wrong"]);
  const readOpacity = (path) =>
    card
      .locator(`.${path} .thought pre`)
      .first()
      .evaluate((node) => Number(getComputedStyle(node).opacity));
  t.true((await readOpacity("erased")) < (await readOpacity("full")));
  await page.getByLabel("Model").selectOption("After");
  await waitForStatus(page, "No such sample");
  t.is(await page.locator(".sample").count(), 0);
});

test.serial("markup in a model's output, a label or a note stays text", async (t) => {
  const rounds = [{ thought: MARKUP, state: MARKUP }];
  const sample = createSample(0, [1, 1], {
    origin: MARKUP,
    prompt: MARKUP,
    answer: MARKUP,
    branch: rounds[0],
    erased: createResult(1, { rounds, extracted: MARKUP }),
  });
  const content = { title: MARKUP, notes: [MARKUP], arms: { [MARKUP]: [sample] } };
  const directory = await writeComparison(await createTempDirectory(t), content);
  // Bypasses the content security policy, so that only the escaping is tested.
  const { page, faults: errors } = await openReport(t, directory, { bypassCSP: true });
  await waitForStatus(page, "1 to 1 of 1");
  for (const selector of ["h1", ".notes li", "thead th", ".prompt", ".erased .state pre"]) {
    t.is(await page.locator(selector).first().textContent(), MARKUP);
  }
  t.is(await page.evaluate(() => window.ran), undefined);
  t.is(await page.locator("img").count(), 0);
  t.deepEqual(errors, []);
});

test.serial("10,000 samples are rendered only one page at a time", async (t) => {
  const { page, faults: errors } = await openReport(
    t,
    await writeEvaluation(await createTempDirectory(t), createSamples(10_000)),
  );
  await waitForStatus(page, "1 to 5 of 10000");
  t.true((await page.locator("*").count()) < 2000);
  await page.getByLabel("Show").selectOption("Full right, erased wrong (3334)");
  for (let turn = 0; turn < 4; turn++) await page.getByRole("button", { name: "Next" }).click();
  await waitForStatus(page, "21 to 25 of 3334");
  t.is(await page.locator(".prompt").first().textContent(), "question 60");
  t.deepEqual(errors, []);
});

test.serial("a run of one step with no evaluation has only its curves", async (t) => {
  const { page, faults: errors } = await openReport(
    t,
    await writeRun(await createTempDirectory(t), 1),
  );
  t.deepEqual(await page.locator("h2").allTextContents(), ["Training"]);
  t.true((await page.locator("circle").count()) > 0);
  t.deepEqual(errors, []);
});
