// Installs the last commit as a user would: from tarballs without a compiler, and from a git URL.
import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { cp, mkdir, mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import test from "ava";

const { version, devDependencies } = JSON.parse(await readFile("package.json", "utf8"));
const PLATFORM = `linux-${process.arch}-gnu`;
const TYPESCRIPT = ["typescript", "@types/node"].map((name) => `${name}@${devDependencies[name]}`);
const SHORT_DEMO = [
  "--max-steps",
  "2",
  "--sft-steps",
  "20",
  "--eval-limit",
  "16",
  "--threads",
  "1",
];
const PLAIN_DEBIAN = /^(ld-linux|linux-vdso|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so)/;
/** Without what `npm run` adds, which points back at the checkout. */
const ENVIRONMENT = {
  ...Object.fromEntries(
    Object.entries(process.env).filter(([name]) => !/^npm_(?!config_(cache|registry))/.test(name)),
  ),
  PATH: process.env.PATH.split(":")
    .filter((path) => !path.includes("node_modules/.bin"))
    .join(":"),
  npm_config_audit: "false",
  npm_config_fund: "false",
};

const PROGRAM = `import { exportModel, loadModel, type ReplyEvent } from "cerl";

const { output_dir } = await exportModel({ checkpoint: "demo/cerl", output_dir: "exported" });
await using model = await loadModel({ model: output_dir, threads: 1 });
const types: ReplyEvent["type"][] = [];
for await (const event of model.stream("1")) types.push(event.type);
console.log(types[0], types.at(-1));

// @ts-expect-error The options have types.
void (() => loadModel({ model: output_dir, threads: "1" }));
`;

const TSCONFIG = {
  compilerOptions: { strict: true, module: "NodeNext", target: "ES2022", types: ["node"] },
};

async function runCommand(cwd, command, args, env = {}) {
  const options = { cwd, env: { ...ENVIRONMENT, ...env }, maxBuffer: 2 ** 28 };
  const { stdout } = await promisify(execFile)(command, args, options);
  return stdout;
}

async function createProject(t, name) {
  const directory = join(t.context.root, name);
  await mkdir(directory);
  await writeFile(join(directory, "package.json"), '{"type": "module"}');
  return directory;
}

async function checkInstalled(t, project, addon) {
  const linked = (await runCommand(project, "ldd", [addon])).trim().split("\n");
  for (const line of linked) t.regex(line.trim().split(" ")[0].split("/").at(-1), PLAIN_DEBIAN);

  const demo = ["demo", "--output-dir", "demo", "--json", ...SHORT_DEMO];
  const { arms } = JSON.parse(await runCommand(project, "node_modules/.bin/cerl", demo));
  t.true(arms.cerl.counts.pairs > 0);
  t.true(existsSync(join(project, "demo/report.html")));

  await cp(join(project, "node_modules/cerl/examples"), join(project, "examples"), {
    recursive: true,
  });
  await writeFile(join(project, "main.ts"), PROGRAM);
  await writeFile(join(project, "tsconfig.json"), JSON.stringify(TSCONFIG));
  await runCommand(project, "npm", ["install", "--save-dev", ...TYPESCRIPT]);
  await runCommand(project, "node_modules/.bin/tsc", []);
  t.is(await runCommand(project, process.execPath, ["main.js"]), "thought done\n");
}

test.before(async (t) => {
  t.context.root = await mkdtemp(join(tmpdir(), "cerl-package-"));
  t.context.clone = join(t.context.root, "clone");
  await runCommand(".", "git", ["clone", "--quiet", ".", t.context.clone]);
});

test.after.always((t) => rm(t.context.root, { recursive: true, force: true }));

test.serial("the tarballs install with no compiler and no install script", async (t) => {
  const { clone } = t.context;
  await runCommand(clone, "npm", ["run", "package"]);
  const project = await createProject(t, "from-tarballs");
  await cp(join(clone, "build/npm"), project, { recursive: true });
  await rm(join(clone, "build"), { recursive: true });

  const tarballs = [`./cerl-${version}.tgz`, `./cerl-${PLATFORM}-${version}.tgz`];
  await runCommand(project, "npm", ["install", ...tarballs], { CC: "false", CXX: "false" });
  const { packages } = JSON.parse(await readFile(join(project, "package-lock.json"), "utf8"));
  const entries = Object.entries(packages);
  t.deepEqual(
    entries.filter(([, entry]) => entry.hasInstallScript),
    [],
  );
  t.deepEqual(
    entries.filter(([path]) => path.includes("cerl")).map(([, entry]) => entry.resolved),
    tarballs.map((path) => path.replace("./", "file:")),
  );
  await checkInstalled(t, project, `node_modules/cerl-${PLATFORM}/cerl.${PLATFORM}.node`);
});

test.serial("an install from a git URL builds by itself", async (t) => {
  const project = await createProject(t, "from-git");
  await runCommand(project, "npm", ["install", `git+${pathToFileURL(t.context.clone)}`]);
  await checkInstalled(t, project, "node_modules/cerl/build/cpu/Release/cerl.node");
});
