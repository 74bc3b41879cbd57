import type { VERIFIER_NAMES } from "../options/data.js";
import type { Environment } from "../rollout/environment.js";
import type { Message, Tool, ToolCall } from "../tokenizer/types.js";

/** One round of a demonstration, as text without think tags. */
export interface DemonstrationRound {
  thought: string;
  state: string;
  /** The tool calls at the end of the state. */
  tool_calls?: readonly ToolCall[] | undefined;
  /** The tool or user messages that follow. If set, the round ends a turn. */
  response?: readonly Message[] | undefined;
}

export type VerifierName = (typeof VERIFIER_NAMES)[number];

/** Stored fingerprints hash every key and value, in insertion order, except `sourceLocation`. */
export interface Problem {
  /** The file and line, such as `train.jsonl:12`. */
  sourceLocation: string;
  /** The prompt, including the answer-format instruction. Empty when `promptIds` is set. */
  messages: Message[];
  /** A pre-tokenized prompt, which replaces `messages`. */
  promptIds?: number[];
  /** If set, the problem is a multi-turn episode. Rollouts fork it and never mutate it. */
  environment?: Environment;
  /** Tool definitions for `rounds` with tool calls, used when there is no `environment`. */
  tools?: readonly Tool[];
  /** The reference answer for the verifier, if the row has one. */
  answer?: string;
  verifier: VerifierName;
  /** Read from the row or split from its solution. The last state contains the answer. */
  rounds?: DemonstrationRound[];
  /** Number of leading rounds that are context only: untrained, with their thoughts erased. */
  erasedRounds?: number;
  /** A reasoning model's output: one thought and the reply after it. */
  trace?: { thought: string; reply: string };
  /** The raw row, passed to a custom reward. */
  row: Readonly<Record<string, unknown>>;
}

export interface VerificationResult {
  correct: boolean;
  extracted: string | null;
}

export interface Grade {
  /** From 0 (incorrect) to 1 (correct); null when the reward abstained or timed out. */
  score: number | null;
  /** The answer that a built-in verifier extracted. */
  extracted: string | null;
  timedOut: boolean;
}

/** Grades off the main thread. Calls may be concurrent, and are batched. */
export interface Grader {
  /** `completion` is visible text. Rejects if a custom reward throws or exits. */
  grade(problem: Problem, completion: string): Promise<Grade>;
  close(): Promise<void>;
}

/** The argument of a custom reward. */
export interface RewardSample {
  /** The last state, without thoughts. */
  completion: string;
  /** The text of the last user message. */
  prompt: string;
  messages: Message[];
  answer: string | null;
  row: Readonly<Record<string, unknown>>;
}

/** From 0 to 1, true or false, or null to abstain. */
export type RewardValue = number | boolean | null;

export type RewardFunction = (sample: RewardSample) => RewardValue | Promise<RewardValue>;
