import { mkdir, readdir, readFile, readlink, rm, utimes, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { inspect } from "node:util";
import ava from "ava";
import { fetchRepository } from "../../dist/lib/hub/repository.js";
import { openModel, openModelDescription } from "../../dist/lib/models/open.js";
import { expectedError, REFERENCE } from "../models/directories.js";
import { getAdapterFixturePath } from "../support/adapter.js";
import { startMockHub, startMockProxy } from "./mock-hub.js";

// The tests run serially because they configure the hub through `process.env`.
const test = ava.serial;

const WEIGHTS = "model.safetensors";
const FILES = { "config.json": "{}", [WEIGHTS]: "0123456789".repeat(1000), "a b/#1.txt": "" };
const REPO = { type: "model", name: "owner/name" };
const TOKEN = "hf_madeUpForThisTest";

const fetchAll = (executionContext, repo = REPO) =>
  fetchRepository(repo, [(paths) => paths], executionContext);
const getCacheRoot = (hub) => join(hub.home, "hub", "models--owner--name");
const readWeights = (directory) => readFile(join(directory, WEIGHTS), "utf8");
const sendAndDisconnect = (response, bytes) =>
  response.write(bytes.subarray(0, 100), () => setTimeout(() => response.destroy(), 20));
const interceptWeights = (send) => (response, bytes, path) =>
  path === WEIGHTS ? send(response, bytes) : response.end(bytes);

async function readFiles(directory, names) {
  const readEntry = async (name) => [name, await readFile(join(directory, name))];
  return Object.fromEntries(
    await Promise.all((names ?? (await readdir(directory))).map(readEntry)),
  );
}

test("files are downloaded once, to the standard cache layout, with progress", async (t) => {
  const hub = await startMockHub(t, FILES);
  const reports = [];
  const directory = await fetchAll({ onProgress: (progress) => reports.push(progress) });
  t.is(directory, join(getCacheRoot(hub), "snapshots", hub.commit));
  for (const [path, text] of Object.entries(FILES))
    t.is(await readFile(join(directory, path), "utf8"), text);
  t.regex(await readlink(join(directory, WEIGHTS)), /^\.\.\/\.\.\/blobs\/[0-9a-f]{64}$/);
  t.is(await readFile(join(getCacheRoot(hub), "refs", "main"), "utf8"), hub.commit);
  t.deepEqual(reports.at(-1), { stage: `download ${WEIGHTS}`, done: 10_000, total: 10_000 });

  hub.downloads = [];
  hub.commit = "b".repeat(40);
  t.is(await readWeights(await fetchAll()), FILES[WEIGHTS]);
  t.deepEqual(hub.downloads, []);
});

test("hub and storage requests use the proxy unless NO_PROXY matches", async (t) => {
  await startMockHub(t, FILES);
  const { url, tunnels } = await startMockProxy(t);
  process.env.HTTP_PROXY = url;
  process.env.NO_PROXY = "127.0.0.1";
  await fetchRepository(REPO, [() => ["config.json"]]);
  t.deepEqual(tunnels, []);
  delete process.env.NO_PROXY;
  t.is(await readWeights(await fetchAll()), FILES[WEIGHTS]);
  t.is(new Set(tunnels).size, 2);
});

test("only the selected files of a dataset revision are fetched, into HF_HUB_CACHE", async (t) => {
  const hub = await startMockHub(t, FILES);
  process.env.HF_HUB_CACHE = join(hub.home, "elsewhere");
  const repo = { type: "dataset", name: "owner/name", revision: "refs/pr/1" };
  const directory = await fetchRepository(repo, [() => ["config.json"]]);
  t.true(directory.startsWith(join(hub.home, "elsewhere", "datasets--owner--name")));
  t.deepEqual(await readdir(directory), ["config.json"]);
  t.regex(hub.requests[0].url, /^\/api\/datasets\/owner\/name\/revision\/refs%2Fpr%2F1/);
  t.regex(hub.requests.at(-1).url, /^\/datasets\/owner\/name\/resolve\//);
});

test("two concurrent downloads both succeed", async (t) => {
  await startMockHub(t, FILES);
  for (const directory of await Promise.all([fetchAll(), fetchAll()]))
    t.is(await readWeights(directory), FILES[WEIGHTS]);
});

test("if the hub is down, a cached snapshot is used only if it is complete", async (t) => {
  const hub = await startMockHub(t, FILES);
  const fetchWeights = (executionContext) =>
    fetchRepository(REPO, [() => [WEIGHTS]], executionContext);
  const directory = await fetchWeights();
  hub.stop();
  const warnings = [];
  t.is(await fetchWeights({ onNotice: (warning) => warnings.push(warning) }), directory);
  t.regex(warnings.join(), /Using the cached copy/);
  await t.throwsAsync(fetchAll(), expectedError(/Check the connection/));
});

test("HF_HUB_OFFLINE makes no request and finds other clients' snapshots", async (t) => {
  const hub = await startMockHub(t, FILES);
  const directory = await fetchAll();
  await rm(join(getCacheRoot(hub), ".cerl"), { recursive: true });
  hub.requests = [];
  process.env.HF_HUB_OFFLINE = "1";
  t.is(await fetchAll(), directory);
  await t.throwsAsync(
    fetchAll({}, { ...REPO, name: "owner/other" }),
    expectedError(/HF_HUB_OFFLINE/),
  );
  Object.assign(process.env, { HF_HUB_OFFLINE: "", TRANSFORMERS_OFFLINE: "1" });
  t.is(await fetchAll(), directory);
  t.deepEqual(hub.requests, []);
});

for (const supportsRanges of [true, false]) {
  test(`a download resumes after a disconnect, ${supportsRanges ? "with" : "without"} ranges`, async (t) => {
    const hub = await startMockHub(t, { [WEIGHTS]: FILES[WEIGHTS] });
    hub.supportsRanges = supportsRanges;
    hub.send = (response, bytes) =>
      hub.downloads.length === 1 ? sendAndDisconnect(response, bytes) : response.end(bytes);
    t.is(await readWeights(await fetchAll()), FILES[WEIGHTS]);
    t.is(hub.downloads[1].range, "bytes=100-");
  });
}

test("a download retries while its offset advances, and after HTTP 429 or 503", async (t) => {
  const hub = await startMockHub(t, { [WEIGHTS]: FILES[WEIGHTS] });
  hub.send = (response, bytes) =>
    hub.downloads.length <= 6 ? sendAndDisconnect(response, bytes) : response.end(bytes);
  hub.storageErrors = [429, 503];
  t.is(await readWeights(await fetchAll()), FILES[WEIGHTS]);
  t.is(hub.downloads.at(-1).range, "bytes=600-");
});

const FAILURES = {
  "disconnects repeatedly": [(response) => response.destroy(), /Check the connection/],
  stalls: [(response) => response.flushHeaders(), /stalled/],
  "is corrupt": [(response, bytes) => response.end(bytes.fill(0)), /checksum/],
};
for (const [name, [send, message]] of Object.entries(FAILURES)) {
  test(`an update that ${name} preserves the snapshot and leaves no partial file`, async (t) => {
    const hub = await startMockHub(t, FILES);
    const oldSnapshot = await fetchAll();
    const blobs = await readdir(join(getCacheRoot(hub), "blobs"));
    const newWeights = "newer".repeat(1000);
    hub.commit = "b".repeat(40);
    hub.files = { [WEIGHTS]: newWeights };
    hub.send = interceptWeights(send);
    if (name === "stalls") process.env.HF_HUB_DOWNLOAD_TIMEOUT = "0.05";
    await t.throwsAsync(fetchAll(), expectedError(message));
    t.deepEqual(await readdir(join(getCacheRoot(hub), "blobs")), blobs);
    hub.apiError = [503, ""];
    t.is(await fetchAll(), oldSnapshot);

    delete process.env.HF_HUB_DOWNLOAD_TIMEOUT;
    Object.assign(hub, { apiError: undefined, send: (response, bytes) => response.end(bytes) });
    t.is(await readWeights(await fetchAll()), newWeights);
  });
}

test("an abort cancels a download and leaves no partial file", async (t) => {
  const hub = await startMockHub(t, { [WEIGHTS]: FILES[WEIGHTS] });
  hub.send = (response, bytes) => response.write(bytes.subarray(0, 100));
  const controller = new AbortController();
  const executionContext = { signal: controller.signal, onProgress: () => controller.abort() };
  t.is((await fetchAll(executionContext).catch((error) => error)).name, "AbortError");
  t.deepEqual(await readdir(join(getCacheRoot(hub), "blobs")), []);
});

test("a download removes the stale partial file of a killed process", async (t) => {
  const hub = await startMockHub(t, { [WEIGHTS]: FILES[WEIGHTS] });
  const directory = await fetchAll();
  const blob = join(directory, await readlink(join(directory, WEIGHTS)));
  await rm(blob);
  await writeFile(`${blob}.dead.incomplete`, "012");
  await utimes(`${blob}.dead.incomplete`, 0, 0);
  t.is(await readWeights(await fetchAll()), FILES[WEIGHTS]);
  t.is((await readdir(join(getCacheRoot(hub), "blobs"))).length, 1);
});

test("a token from the file or HF_TOKEN is sent to the hub, never to a redirect", async (t) => {
  for (const setToken of [
    (hub) => writeFile(join(hub.home, "token"), `${TOKEN}\n`),
    () => Object.assign(process.env, { HF_TOKEN: TOKEN }),
  ]) {
    const hub = await startMockHub(t, FILES);
    await setToken(hub);
    await fetchAll();
    t.deepEqual(
      [...new Set(hub.requests.map((request) => request.authorization))],
      [`Bearer ${TOKEN}`],
    );
    t.deepEqual([...new Set(hub.downloads.map((request) => request.authorization))], [undefined]);
  }
});

test("HF_HUB_DISABLE_IMPLICIT_TOKEN omits the authorization header", async (t) => {
  const hub = await startMockHub(t, FILES);
  Object.assign(process.env, { HF_TOKEN: TOKEN, HF_HUB_DISABLE_IMPLICIT_TOKEN: "1" });
  await fetchAll();
  t.deepEqual([...new Set(hub.requests.map((request) => request.authorization))], [undefined]);
});

test("the error for a missing path that is a valid hub id reports both lookups", async (t) => {
  const hub = await startMockHub(t, FILES);
  hub.apiError = [401, "RepoNotFound"];
  await t.throwsAsync(openModel("test/absent"), expectedError(/^There is no directory.*not found/));
  await t.throwsAsync(openModel("owner/absent"), expectedError(/^Cannot fetch/));
});

test("HTTP errors suggest a fix and never contain the token", async (t) => {
  const hub = await startMockHub(t, FILES);
  const cases = [
    [TOKEN, [401, "RepoNotFound"], /not found.*Check the name/],
    [TOKEN, [404, "RevisionNotFound"], /no revision "main"/],
    [TOKEN, [403, "GatedRepo"], /gated.*your token/],
    ["", [401, "GatedRepo"], /gated.*set HF_TOKEN/],
    [TOKEN, [500, ""], /status 500.*later/],
    [`${TOKEN}\nmore`, undefined, /Copy it again/],
  ];
  for (const [token, apiError, message] of cases) {
    process.env.HF_TOKEN = token;
    hub.apiError = apiError;
    const error = await t.throwsAsync(fetchAll(), expectedError(message));
    t.false(inspect(error).includes(TOKEN));
  }
});

test("a name, revision or listed path with a parent reference throws", async (t) => {
  const hub = await startMockHub(t, { "../../../escaped": "text" });
  await t.throwsAsync(fetchAll(), expectedError(/resolves outside/));
  await t.throwsAsync(fetchAll({}, { ...REPO, name: "../name" }), expectedError(/owner\/name/));
  await t.throwsAsync(
    fetchAll({}, { ...REPO, revision: "../../x" }),
    expectedError(/not a branch/),
  );
  t.deepEqual(await readdir(hub.home), []);
});

test("an unwritable cache throws an error that suggests HF_HOME", async (t) => {
  const hub = await startMockHub(t, FILES);
  await mkdir(getCacheRoot(hub), { recursive: true });
  await writeFile(join(getCacheRoot(hub), "blobs"), "");
  await t.throwsAsync(fetchAll(), expectedError(/set HF_HOME/));
});

test("opening a model by hub id downloads only the required files", async (t) => {
  const hub = await startMockHub(t, await readFiles(join(REFERENCE, "llama")));
  const listWeightDownloads = () =>
    hub.downloads.filter(({ path }) => path.endsWith(".safetensors"));
  t.is((await openModelDescription("owner/name@v2")).architecture.family, "llama");
  t.regex(hub.requests[0].url, /revision\/v2/);
  t.is(listWeightDownloads().length, 0);
  t.is((await openModel("owner/name")).tensors.size, 35);
  t.is(listWeightDownloads().length, 2);
  hub.stop();
  t.is((await openModel("owner/name")).tensors.size, 35);
});

test("opening an adapter by hub id resolves its base model", async (t) => {
  const names = ["adapter_config.json", "adapter_model.safetensors"];
  await startMockHub(t, await readFiles(getAdapterFixturePath("qwen3"), names));
  t.is((await openModelDescription("owner/name")).architecture.family, "qwen3");
  t.like((await openModel("owner/name")).adapter, { rank: 4, alpha: 8 });
});

test("an unsupported model throws before its weights are downloaded", async (t) => {
  const hub = await startMockHub(t, { ...FILES, "config.json": '{"model_type": "gpt2"}' });
  await t.throwsAsync(openModel("owner/name"), expectedError(/"gpt2"/));
  const paths = hub.downloads.map(({ path }) => path);
  t.deepEqual(paths, ["config.json"]);
});
