import { z } from "zod";
import { loadOptions } from "./library.js";
import { optionalString, type ParsedOptions, positiveCount } from "./parse.js";

const MAX_PORT = 65_535;
/** Parsing a larger body would block the event loop. */
const MAX_BODY_MB = 32;

const listenOptions = {
  host: z
    .string()
    .min(1)
    .default("127.0.0.1")
    .describe("Bind address; non-loopback requires an API key"),
  port: z.int().min(0).max(MAX_PORT).default(8000).describe("TCP port; 0 selects a free port"),
  api_key: optionalString.describe("Required bearer token (CERL_API_KEY)"),
  max_requests: positiveCount
    .default(256)
    .describe("Maximum running and queued replies; excess gets HTTP 429"),
  max_body_mb: z
    .number()
    .positive()
    .max(MAX_BODY_MB)
    .default(4)
    .describe("Maximum request body in MiB; excess gets HTTP 413"),
};

export const serveOptions = { ...loadOptions, ...listenOptions };

export type ServeOptions = ParsedOptions<typeof serveOptions>;
