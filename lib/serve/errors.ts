import type { ContentfulStatusCode } from "hono/utils/http-status";
import { CerlError, EngineError } from "../common/errors.js";

const ERROR_TYPES: Partial<Record<ContentfulStatusCode, string>> = {
  401: "authentication_error",
  403: "permission_error",
  429: "rate_limit_error",
  500: "server_error",
};

/** An HTTP error in the OpenAI response format. */
export class ApiError extends Error {
  constructor(
    readonly status: ContentfulStatusCode,
    message: string,
    readonly code: string | null = null,
    /** The name of the invalid request field. */
    readonly param: string | null = null,
  ) {
    super(message);
  }

  /** Maps input errors to 400. Other errors map to 500, with details passed only to `onError`. */
  static from(error: unknown, onError: (error: unknown) => void): ApiError {
    if (error instanceof ApiError) return error;
    if (error instanceof CerlError && !(error instanceof EngineError)) {
      return new ApiError(400, error.message);
    }
    onError(error);
    return new ApiError(500, "Internal server error. See the server log.");
  }

  get body(): object {
    const { message, code, param } = this;
    const type = ERROR_TYPES[this.status] ?? "invalid_request_error";
    return { error: { message, type, param, code } };
  }
}
