import { once } from "node:events";
import { createServer } from "node:http";
import { type AddressInfo, isIPv6 } from "node:net";
import { inspect } from "node:util";
import { getRequestListener } from "@hono/node-server";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { type Controls, loadModel, type Model } from "../index.js";
import { loadOptions } from "../options/library.js";
import { type OptionsInput, parseOptions, pickOptions } from "../options/parse.js";
import { type ServeOptions, serveOptions } from "../options/serve.js";
import { isLoopback } from "./access.js";
import { OpenAiApi } from "./app.js";

export interface Server extends AsyncDisposable {
  /** The base URL for clients, including `/v1`. */
  readonly url: string;
  readonly model: Model;
  /** Closes all connections and the model. */
  close(): Promise<void>;
}

/** Serves an already loaded model. */
export async function listen(
  model: Model,
  options: ServeOptions,
  { onNotice }: Controls = {},
): Promise<Server> {
  const { host, port } = options;
  const onError = (error: unknown): void =>
    onNotice?.(`A request failed: ${error instanceof CerlError ? error.message : inspect(error)}`);
  const { app } = new OpenAiApi(model, options, onError);
  const httpServer = createServer(getRequestListener(app.fetch, { overrideGlobalObjects: false }));
  try {
    await once(httpServer.listen(port, host), "listening");
  } catch (error) {
    await model.close();
    const message = `Cannot listen on port ${port} of ${host}: ${getErrorMessage(error)}`;
    throw new CerlError(`${message}. Change --host or --port.`);
  }
  const close = (): Promise<void> => {
    httpServer.close();
    httpServer.closeAllConnections();
    return model.close();
  };
  const boundPort = (httpServer.address() as AddressInfo).port;
  const url = `http://${isIPv6(host) ? `[${host}]` : host}:${boundPort}/v1`;
  return { url, model, close, [Symbol.asyncDispose]: close };
}

/** Loads a model and serves it over the OpenAI protocol. */
export async function serve(
  rawOptions: OptionsInput<typeof serveOptions>,
  executionContext: Controls = {},
): Promise<Server> {
  const options = parseOptions(serveOptions, rawOptions);
  options.api_key ??= process.env.CERL_API_KEY || undefined;
  if (options.api_key === undefined && !isLoopback(options.host)) {
    throw new CerlError(
      `host ${options.host} is not a loopback address, so it requires an API key. ` +
        "Set CERL_API_KEY or --api-key, or omit --host.",
    );
  }
  const modelOptions = { ...pickOptions(loadOptions, options), model: options.model };
  return listen(await loadModel(modelOptions, executionContext), options, executionContext);
}
