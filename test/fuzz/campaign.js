// Usage: node test/fuzz/campaign.js addon|parsers FIRST_SEED SEED_COUNT
// Prints each seed as it starts, so that the last line identifies a crash, then the counts.
import { writeSync } from "node:fs";
import { loadTestDevice } from "../support/engine.js";
import { fuzzAddon } from "./addon-fuzzer.js";
import { fuzzParsers } from "./parser-fuzzer.js";

const [target, firstSeed, seedCount] = process.argv.slice(2);
const printLine = (line) => writeSync(process.stdout.fd, `${line}\n`);
const teardowns = [];
const scope = { teardown: (teardown) => teardowns.push(teardown) };

const result =
  target === "addon"
    ? {
        counts: await fuzzAddon(loadTestDevice(), Number(firstSeed), Number(seedCount), printLine),
        findings: [],
      }
    : await fuzzParsers(scope, Number(firstSeed), Number(seedCount), printLine);
for (const teardown of teardowns) await teardown();
console.log(JSON.stringify(result));
