import test from "ava";
import * as fc from "fast-check";
import { WORDS } from "../../dist/lib/addon/types.js";
import { getTokenIds } from "../../dist/lib/engine/context.js";
import { packSequences } from "../../dist/lib/engine/pack.js";
import { createContext } from "../support/engine.js";
import { createSequence } from "../support/training.js";

function createLimits(microBatchRows, maxPassRows = 1000) {
  return { microBatchRows, maxPassRows };
}

/** Returns each target's token and the keys that its row attends to under the tree mask. */
function unpackTargets({ batch, sequenceIndices, tokenIndices }) {
  return [...batch.targetRows].flatMap((row, position) => {
    const visible = [...batch.tokens.keys()].filter((key) => key <= row && row < batch.ends[key]);
    const count = batch.targetStarts[position + 1] - batch.targetStarts[position];
    return Array.from({ length: count }, (_, offset) => {
      const target = batch.targetStarts[position] + offset;
      return {
        sequenceIndex: sequenceIndices[target],
        index: tokenIndices[target],
        token: batch.targets[target * WORDS.target],
        seen: visible.map((key) => batch.tokens[key]),
        positions: visible.map((key) => batch.positions[key]),
        temperature: batch.temperatures[position],
      };
    });
  });
}

test("every target is packed once, and its row attends to exactly its context", async (t) => {
  const createIdsArbitrary = (minLength) => fc.array(fc.nat(1), { minLength, maxLength: 6 });
  const sequences = fc.array(
    fc
      .tuple(
        createIdsArbitrary(1),
        createIdsArbitrary(0),
        createIdsArbitrary(1),
        fc.nat(2),
        fc.constantFrom(1, 0.5),
      )
      .map(([x, h, a, forced, temperature]) =>
        createSequence(createContext(x, h), a, {
          temperature,
          logprobs: a.map((_, position) => (position < forced ? null : 0)),
        }),
      ),
    { maxLength: 12 },
  );
  const property = fc.property(
    sequences,
    fc.integer({ min: 1, max: 60 }),
    fc.boolean(),
    (input, maxRowCount, share) => {
      const expected = input.flatMap(({ context, ids, logprobs, temperature }, sequenceIndex) =>
        ids.flatMap((token, index) => {
          const seen = [...getTokenIds(context), ...ids.slice(0, index)];
          const target = {
            sequenceIndex,
            index,
            token,
            seen,
            positions: [...seen.keys()],
            temperature,
          };
          return logprobs[index] === null ? [] : [target];
        }),
      );
      const targets = packSequences(input, createLimits(maxRowCount), share).flatMap(unpackTargets);
      t.deepEqual(
        targets.sort((a, b) => a.sequenceIndex - b.sequenceIndex || a.index - b.index),
        expected,
      );
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test("equal prefixes are computed once, and a last action needs no row", (t) => {
  const sequences = [
    createSequence(createContext([1, 2]), [3, 4, 9]),
    createSequence(createContext([1], [2, 3]), [5, 9]),
  ];
  const [{ batch }] = packSequences(sequences, createLimits(100));
  t.deepEqual([...batch.tokens], [1, 2, 3, 4, 5]);
  t.deepEqual([...batch.ends], [5, 5, 5, 4, 5]);
  t.is(packSequences(sequences, createLimits(100), false)[0].batch.tokens.length, 8);
});

test("siblings share a context that is longer than a micro-batch, up to maxPassRows", (t) => {
  const context = createContext(Array(50).fill(1));
  const sequences = [2, 3, 4, 5].map((id) => createSequence(context, [id, id, id]));
  const getRowCounts = (input) =>
    packSequences(sequences, input).map(({ batch }) => batch.tokens.length);
  t.deepEqual(getRowCounts(createLimits(10)), [58]);
  t.deepEqual(getRowCounts(createLimits(10, 55)), [54, 54]);
});

test("without sharing, the rows are those of one sequence for each state", (t) => {
  const [prompt, thought] = [createContext([1, 2]), [3, 4, 5]];
  const states = [6, 7, 7].map((id) => createSequence(createContext([1, 2], thought), [id, id, 9]));
  const getRowCounts = (input) =>
    packSequences([createSequence(prompt, thought), ...states], input, false).map(
      ({ batch }) => batch.tokens.length,
    );
  t.deepEqual(getRowCounts(createLimits(100)), [3 * 7]);
  t.deepEqual(getRowCounts(createLimits(12)), [7, 7, 7]);
});
