import type { EvalSample, PathName, PathResult, RoundText } from "../../eval/sample.js";
import { createElement } from "./element.js";

const PATH_TITLES: Record<PathName, string> = { full: "Full", erased: "Erased", skip: "Skip" };
const FINISH_TEXT = { rounds: "out of rounds", context: "out of context", malformed: "malformed" };

function renderBlock(className: string, label: string, text: string): HTMLElement {
  const trimmedText = text.trim();
  const body = createElement("pre", trimmedText ? "" : "empty", trimmedText || "(empty)");
  return createElement("div", `span ${className}`, createElement("small", "", label), body);
}

function renderRound({ thought, state }: RoundText, round: number, isErased: boolean): Node[] {
  const label = isErased ? `Thought ${round}, erased after its state` : `Thought ${round}`;
  const block = renderBlock(isErased ? "thought dimmed" : "thought", label, thought);
  return state === null ? [block] : [block, renderBlock("state", `State ${round}`, state)];
}

function renderBadge({ score, finish }: PathResult): HTMLElement {
  if (finish !== "stop") return createElement("span", "badge fails", FINISH_TEXT[finish]);
  if (score === 1) return createElement("span", "badge holds", "right");
  if (score === 0) return createElement("span", "badge fails", "wrong");
  return createElement("span", "badge undecided", score?.toFixed(2) ?? "unscored");
}

function renderPathColumn(sample: EvalSample, path: PathName): HTMLElement {
  const { branch } = sample;
  const result = sample[path];
  const isErased = path !== "full";
  const heading = createElement("h4", "", PATH_TITLES[path], result && renderBadge(result));
  if (!result) {
    const note = createElement("p", "description", "No round is left.");
    return createElement("div", `path ${path}`, heading, note);
  }
  const branchBlocks =
    path === "skip"
      ? [renderBlock("state", `State ${branch.round}, with no thought`, branch.skip_state)]
      : renderRound(branch, branch.round, isErased);
  const laterBlocks = result.rounds.flatMap((round, index) =>
    renderRound(round, branch.round + index + 1, isErased),
  );
  const answerElement =
    result.extracted !== null && createElement("p", "answer", `Read as: ${result.extracted}`);
  return createElement(
    "div",
    `path ${path}`,
    heading,
    ...branchBlocks,
    ...laterBlocks,
    answerElement,
  );
}

export function createSampleCard(sample: EvalSample): HTMLElement {
  const paths = Object.keys(PATH_TITLES) as PathName[];
  return createElement(
    "article",
    "card sample",
    createElement("h3", "", `${sample.origin}, sample ${sample.sample + 1}`),
    createElement("pre", "prompt", sample.prompt),
    sample.answer !== null && createElement("p", "answer", `Right answer: ${sample.answer}`),
    ...sample.prefix.flatMap((round, index) => renderRound(round, index + 1, true)),
    createElement("div", "paths", ...paths.map((path) => renderPathColumn(sample, path))),
  );
}
