import { globSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import test from "ava";

/** A directory of lib may import from itself, and from the first one up to the one named here. */
const LAST_ALLOWED = {
  common: "common",
  options: "common",
  addon: "common",
  distributed: "addon",
  hub: "distributed",
  tokenizer: "hub",
  models: "tokenizer",
  engine: "models",
  rollout: "engine",
  rewards: "rollout",
  data: "rewards",
  eval: "data",
  algorithms: "data",
  train: "algorithms",
  prepare: "train",
  export: "prepare",
  report: "export",
  bench: "report",
  compare: "bench",
  api: "compare",
  "index.ts": "api",
  serve: "index.ts",
  cli: "serve",
};
const ORDER = Object.keys(LAST_ALLOWED);

/** Static, dynamic and type-only imports, as paths relative to lib. */
function parseImports(filePath, source) {
  const matches = source.matchAll(/(?:from |import\()"(\.[^"]+)\.js"/g);
  return [...matches].map(([, target]) => join(dirname(filePath), `${target}.ts`));
}

function isAllowed(filePath, target) {
  const [from, to] = [filePath, target].map((path) => path.split("/")[0]);
  return from === to || ORDER.slice(0, ORDER.indexOf(LAST_ALLOWED[from]) + 1).includes(to);
}

/** One cycle for each back edge of a depth-first search. */
function findCycles(graph) {
  const cycles = [];
  const visited = new Set();
  const visit = (filePath, stack) => {
    if (stack.includes(filePath)) cycles.push(stack.slice(stack.indexOf(filePath)));
    if (visited.has(filePath)) return;
    visited.add(filePath);
    for (const target of graph.get(filePath)) visit(target, [...stack, filePath]);
  };
  for (const filePath of graph.keys()) visit(filePath, []);
  return cycles;
}

const graph = new Map(
  globSync("**/*.ts", { cwd: "lib" }).map((filePath) => [
    filePath,
    parseImports(filePath, readFileSync(join("lib", filePath), "utf8")),
  ]),
);

test("each directory of lib imports only from its allowed layers", (t) => {
  const directories = new Set(graph.keys().map((filePath) => filePath.split("/")[0]));
  t.deepEqual([...directories].sort(), ORDER.toSorted());
  const violations = [...graph].flatMap(([filePath, targets]) =>
    targets.filter((target) => !isAllowed(filePath, target)).map((it) => `${filePath} -> ${it}`),
  );
  t.deepEqual(violations, []);
});

test("lib has no import cycle", (t) => {
  t.deepEqual(findCycles(graph), []);
});

test("an import from a later or skipped layer is not allowed", (t) => {
  t.true(isAllowed("engine/a.ts", "models/b.ts"));
  t.false(isAllowed("engine/a.ts", "train/b.ts"));
  t.false(isAllowed("algorithms/a.ts", "eval/b.ts"));
});

test("a cycle through a type-only import is found", (t) => {
  const cyclic = new Map([
    ["x/a.ts", parseImports("x/a.ts", 'import type { B } from "../y/b.js";')],
    ["y/b.ts", parseImports("y/b.ts", 'const { a } = await import("../x/a.js");')],
  ]);
  t.deepEqual(findCycles(cyclic), [["x/a.ts", "y/b.ts"]]);
});
