import type { TrainOptions } from "../options/train.js";
import { createCerlObjective } from "./cerl.js";
import { createGrpoObjective } from "./grpo.js";
import type { Objective } from "./objective.js";
import { createSftObjective } from "./sft.js";

/** By `method`. Each factory's parameter type lists the only options that it can read. */
const FACTORIES = { cerl: createCerlObjective, grpo: createGrpoObjective, sft: createSftObjective };

export function createObjective(options: TrainOptions): Objective {
  return FACTORIES[options.method](options);
}
