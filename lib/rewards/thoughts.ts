import { END_THINK, THINK } from "../rollout/tags.js";
import type { DemonstrationRound } from "./types.js";

/** Returns the text after the last thought, or "" if that thought is unclosed. */
export function extractLastState(completion: string): string {
  const closeIndex = completion.lastIndexOf(END_THINK);
  const suffix = closeIndex < 0 ? completion : completion.slice(closeIndex + END_THINK.length);
  return suffix.includes(THINK) ? "" : suffix;
}

/** Returns undefined if the tags are unbalanced. A template may have opened the first thought. */
export function parseTaggedRounds(text: string): DemonstrationRound[] | undefined {
  const parts = text.trimStart().split(THINK);
  if (parts[0] === "") parts.shift();
  const pairs = parts.map((part) => part.split(END_THINK));
  if (pairs.length === 0 || pairs.some((pair) => pair.length !== 2)) return undefined;
  return pairs.map(([thought, state]) => ({ thought: thought.trim(), state: state.trim() }));
}
