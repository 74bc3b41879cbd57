export { diagnose } from "./addon/diagnose.js";
export {
  assignCredit,
  type RewardShape,
  type ThoughtResult as ThoughtOutcomes,
} from "./algorithms/hsco.js";
export type { Metrics } from "./algorithms/training-sample.js";
export { Conversation, type ConversationOptions, type TurnOptions } from "./api/conversation.js";
export { generate } from "./api/generate.js";
export { grade } from "./api/grade.js";
export { type LoadModelOptions, loadModel, Model, type ModelStats } from "./api/model.js";
export type { Score } from "./api/score.js";
export { type TinyModelOptions, writeTinyModel } from "./api/tiny-model.js";
export { type RunnableTool, toolbox } from "./api/toolbox.js";
export {
  advantages,
  type Example,
  loadTrainer,
  type Reinforcement,
  type Rollout,
  type RolloutOptions,
  type StepOptions,
  Trainer,
  type TrainerOptions,
} from "./api/trainer.js";
export type { Input, Reply, ReplyEvent, ReplyOptions, Usage } from "./api/types.js";
export { benchErasure } from "./bench/erasure.js";
export { benchLoss } from "./bench/loss.js";
export { benchRollout } from "./bench/rollout.js";
export { benchStep } from "./bench/step.js";
export { benchTrain } from "./bench/train.js";
export { CerlError, EngineError } from "./common/errors.js";
export type { ExecutionContext as Controls, Progress } from "./common/progress.js";
export type { Seed } from "./common/random.js";
export { version } from "./common/version.js";
export { compare } from "./compare/compare.js";
export { demo } from "./compare/demo.js";
export { SAFE_VOCABULARY } from "./data/safe.js";
export type { EnvironmentFactory } from "./data/types.js";
export { type EvalContext as EvalControls, evaluate } from "./eval/evaluate.js";
export type { Evaluation } from "./eval/evaluation.js";
export type { GradedRow } from "./eval/grade-file.js";
export { formatEvaluations } from "./eval/table.js";
export { type ExportResult, exportModel } from "./export/export.js";
export type { TrainOptionsInput as TrainOptions } from "./options/train.js";
export { prepare } from "./prepare/prepare.js";
export { writeReport } from "./report/report.js";
export type {
  DemonstrationRound as WorkedRound,
  RewardFunction,
  RewardSample,
  RewardValue,
} from "./rewards/types.js";
export type { Completion, CompletionSegment } from "./rollout/completion.js";
export type { Action, Environment } from "./rollout/environment.js";
export type { RoundSampler } from "./rollout/sampler.js";
export {
  commit,
  continues,
  type Path,
  type Round,
  type Span,
  type Trace,
} from "./rollout/trace.js";
export type { Message, Tokenizer, Tool, ToolCall, ToolDefinition } from "./tokenizer/types.js";
export { type DryRun, dryRun } from "./train/dry-run.js";
export { cardPlan, type GpuPlan as CardPlan } from "./train/gpu-plan.js";
export { type TrainContext as TrainControls, type TrainResult, train } from "./train/train.js";
