import { getErrorMessage } from "../common/errors.js";
import type { Environment } from "../rollout/environment.js";
import type { Message, ToolCall, ToolDefinition } from "../tokenizer/types.js";

export interface RunnableTool extends ToolDefinition {
  /** `values` is not validated against `parameters`. A non-string result is sent as JSON. */
  run(values: Record<string, unknown>, signal?: AbortSignal): unknown;
}

/** Creates an environment from stateless tools. A tool's error is returned to the model as text. */
export function toolbox(tools: readonly RunnableTool[]): Environment {
  const runTool = async (call: ToolCall, signal?: AbortSignal): Promise<string> => {
    const tool = tools.find(({ name }) => name === call.name);
    if (!tool) return `Error: there is no tool named ${call.name}.`;
    try {
      const result = await tool.run(JSON.parse(call.arguments), signal);
      return typeof result === "string" ? result : JSON.stringify(result ?? null);
    } catch (error) {
      signal?.throwIfAborted();
      return `Error: ${getErrorMessage(error)}`;
    }
  };
  const environment: Environment = {
    tools,
    async respond({ calls }, signal) {
      const results: Message[] = [];
      for (const call of calls) {
        results.push({ role: "tool", content: await runTool(call, signal) });
      }
      return results;
    },
    fork: () => environment,
  };
  return environment;
}
