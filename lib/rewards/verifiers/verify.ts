import { extractLastState } from "../thoughts.js";
import type { Grade, VerifierName } from "../types.js";
import { verifyChoice } from "./choice.js";
import { verifyExact } from "./exact.js";
import { verifyGrid } from "./grid.js";
import { verifyMath } from "./math.js";
import type { LazyAlgebra } from "./math-equality.js";

export interface VerifierInput {
  verifier: VerifierName;
  answer: string;
  completion: string;
}

const VERIFIERS = { math: verifyMath, choice: verifyChoice, grid: verifyGrid, exact: verifyExact };

export function verifyAnswer(input: VerifierInput, loadAlgebra: LazyAlgebra): Grade {
  const { verifier, answer, completion } = input;
  const state = extractLastState(completion);
  const { correct, extracted } = VERIFIERS[verifier](state, answer, loadAlgebra);
  return { score: Number(correct), extracted, timedOut: false };
}
