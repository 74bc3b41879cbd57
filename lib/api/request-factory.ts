import { deriveSeed, type Seed } from "../common/random.js";
import type { Engine } from "../engine/engine.js";
import { requestOptions } from "../options/library.js";
import { parseOptions, pickOptions } from "../options/parse.js";
import type { ReplyRequest } from "./reply.js";
import type { ReplyOptions } from "./types.js";

/** State shared by a model and its conversations: engine, default options and request count. */
export class RequestFactory {
  readonly #defaults: ReplyOptions;
  #requestCount = 0;

  constructor(
    readonly engine: Engine,
    readonly options: { seed: number },
  ) {
    this.#defaults = pickOptions(requestOptions, options);
  }

  /** Request n uses the same seed as row n of `cerl generate`. */
  nextSeed(): Seed {
    return deriveSeed(this.options.seed, "generate", this.#requestCount++);
  }

  /** If `rawOptions.seed` is set, the request's seed depends only on that value and `turnIndex`. */
  create(rawOptions: ReplyOptions, incremental: boolean, turnIndex = 0): ReplyRequest {
    const options = parseOptions(requestOptions, mergeOptions(this.#defaults, rawOptions));
    const { seed: baseSeed } = rawOptions;
    const seed =
      baseSeed === undefined ? this.nextSeed() : deriveSeed(baseSeed, "generate", turnIndex);
    return { options, seed, incremental };
  }
}

/** Undefined values in `overrides` are ignored. */
export function mergeOptions(defaults: ReplyOptions, overrides: ReplyOptions): ReplyOptions {
  const entries = Object.entries(overrides).filter(([, value]) => value !== undefined);
  return { ...defaults, ...Object.fromEntries(entries) };
}
