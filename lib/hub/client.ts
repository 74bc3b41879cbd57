import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";
import { CerlError, getErrorMessage } from "../common/errors.js";

export interface Repository {
  type: "model" | "dataset";
  name: string;
  revision?: string;
}

export interface RemoteFile {
  size: number;
  /** SHA-256 for an LFS file, otherwise the git blob hash. Also its file name in the cache. */
  hash: string;
}

/** The files of a commit, keyed by path. */
export type FileListing = ReadonlyMap<string, RemoteFile>;

const DEFAULT_ENDPOINT = "https://huggingface.co";
const LOOKUP_TIMEOUT_SECONDS = 10;
const IDLE_TIMEOUT_SECONDS = 60;
const MAX_TIMEOUT_MS = 2 ** 31 - 1;
const MAX_FILE_COUNT = 1_000_000;

export const COMMIT_PATTERN = /^[0-9a-f]{40}$/;

/** A non-2xx response from the hub. */
export class HubHttpError extends Error {
  constructor(
    readonly status: number,
    readonly code: string | null,
  ) {
    super(`HTTP status ${status}`);
  }
}

function getEnv(name: string): string | undefined {
  return process.env[name]?.trim() || undefined;
}

function getEnvPath(name: string): string | undefined {
  return getEnv(name)?.replace(/^~(?=$|\/)/, homedir());
}

function isEnvEnabled(name: string): boolean {
  return /^(1|on|yes|true)$/i.test(getEnv(name) ?? "");
}

function getTimeoutMs(name: string, defaultSeconds: number): number {
  const seconds = Number(getEnv(name));
  return Math.min(Math.ceil((seconds > 0 ? seconds : defaultSeconds) * 1000), MAX_TIMEOUT_MS);
}

function getHfHome(): string {
  const cacheDirectory = getEnvPath("XDG_CACHE_HOME") ?? join(homedir(), ".cache");
  return getEnvPath("HF_HOME") ?? join(cacheDirectory, "huggingface");
}

export function getCacheDirectory(): string {
  return getEnvPath("HF_HUB_CACHE") ?? join(getHfHome(), "hub");
}

export function isOffline(): boolean {
  return isEnvEnabled("HF_HUB_OFFLINE") || isEnvEnabled("TRANSFORMERS_OFFLINE");
}

async function readToken(): Promise<string | undefined> {
  if (isEnvEnabled("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return undefined;
  const filePath = getEnvPath("HF_TOKEN_PATH") ?? join(getHfHome(), "token");
  const token = getEnv("HF_TOKEN") ?? (await readFile(filePath, "utf8").catch(() => "")).trim();
  // `fetch` would include a malformed header value in its error message.
  if (/[^!-~]/.test(token)) {
    throw new CerlError(
      `The Hugging Face token in HF_TOKEN or ${filePath} must be printable ASCII without spaces. Copy it again.`,
    );
  }
  return token || undefined;
}

type RequestHeaders = Record<string, string>;
type Fetch = (url: string, headers: RequestHeaders, signal: AbortSignal) => Promise<Response>;

/**
 * Many clusters require HTTPS_PROXY. Node's built-in `fetch` supports proxies only through a
 * process-wide setting, which a library must not change.
 */
async function createProxyFetch(): Promise<Fetch> {
  const { EnvHttpProxyAgent, fetch } = await import("undici");
  // Without `proxyTunnel`, undici uses CONNECT for HTTPS only.
  const dispatcher = new EnvHttpProxyAgent({ proxyTunnel: true });
  return (url, headers, signal) => fetch(url, { headers, signal, dispatcher }) as Promise<Response>;
}

/** HTTP client for one repository. The token is sent only to the endpoint's origin. */
export class HubClient {
  readonly idleTimeoutMs = getTimeoutMs("HF_HUB_DOWNLOAD_TIMEOUT", IDLE_TIMEOUT_SECONDS);
  readonly #lookupTimeoutMs = getTimeoutMs("HF_HUB_ETAG_TIMEOUT", LOOKUP_TIMEOUT_SECONDS);
  readonly #endpoint = (getEnv("HF_ENDPOINT") ?? DEFAULT_ENDPOINT).replace(/\/+$/, "");
  readonly #repo: Repository;
  readonly #token: string | undefined;
  readonly #signal: AbortSignal | undefined;

  private constructor(
    repo: Repository,
    token: string | undefined,
    readonly fetch: Fetch,
    signal?: AbortSignal,
  ) {
    this.#repo = repo;
    this.#token = token;
    this.#signal = signal;
    const url = URL.parse(this.#endpoint);
    if (!url?.protocol.startsWith("http") || url.username || url.password) {
      throw new CerlError(
        `HF_ENDPOINT must be a URL such as ${DEFAULT_ENDPOINT}, without credentials.`,
      );
    }
  }

  static async create(repo: Repository, signal?: AbortSignal): Promise<HubClient> {
    return new HubClient(repo, await readToken(), await createProxyFetch(), signal);
  }

  async resolveRevision(revision: string): Promise<string> {
    const hub = await import("@huggingface/hub");
    const { type, name } = this.#repo;
    const query = { name, revision, additionalFields: ["sha" as const], ...this.#getOptions() };
    const { sha } = await (type === "model" ? hub.modelInfo(query) : hub.datasetInfo(query));
    if (!COMMIT_PATTERN.test(sha)) throw new Error("the response contains no commit hash");
    return sha;
  }

  async listFiles(commit: string): Promise<FileListing> {
    const { listFiles } = await import("@huggingface/hub");
    const listing = new Map<string, RemoteFile>();
    const query = { repo: this.#repo, revision: commit, recursive: true, ...this.#getOptions() };
    let entryCount = 0;
    for await (const entry of listFiles(query)) {
      if (++entryCount > MAX_FILE_COUNT)
        throw new Error(`the listing exceeds ${MAX_FILE_COUNT} files`);
      if (entry.type !== "file") continue;
      listing.set(entry.path, { size: entry.size, hash: entry.lfs?.oid ?? entry.oid ?? "" });
    }
    return listing;
  }

  /**
   * Requests `path` from byte `offset`; a status other than 206 means the body starts at byte 0.
   * The download function of @huggingface/hub cannot resume and fails on mirrors without ETags.
   */
  getFile(commit: string, path: string, offset: number, signal: AbortSignal): Promise<Response> {
    const prefix = this.#repo.type === "model" ? "" : "datasets/";
    const filePath = path.split("/").map(encodeURIComponent).join("/");
    const url = `${this.#endpoint}/${prefix}${this.#repo.name}/resolve/${commit}/${filePath}`;
    return this.#get(url, offset > 0 ? { range: `bytes=${offset}-` } : {}, signal);
  }

  /** Formats the cause of `error` and the suggested fix. */
  formatError(error: unknown): string {
    const { type, name, revision = "main" } = this.#repo;
    const url = `${this.#endpoint}/${type === "model" ? "" : "datasets/"}${name}`;
    const token = this.#token ? "check that your token has read access" : "set HF_TOKEN";
    if (!(error instanceof HubHttpError)) {
      const cause = error instanceof Error && error.cause ? error.cause : error;
      const isTimeout = cause instanceof Error && cause.name === "TimeoutError";
      const reason = isTimeout ? "the request timed out" : getErrorMessage(cause);
      return `${this.#endpoint} failed: ${reason}. Check the connection and try again.`;
    }
    if (error.code === "RevisionNotFound") return `the repository has no revision "${revision}".`;
    if (error.code === "GatedRepo" || error.status === 403) {
      return `access is gated or denied (${error.message}). Request it at ${url} and ${token}.`;
    }
    // The hub returns 401 for a nonexistent repository, to avoid disclosing private ones.
    if (error.status === 401 || error.status === 404) {
      return `repository not found at ${url}. Check the name, and if it is private, ${token}.`;
    }
    return `${this.#endpoint} returned ${error.message}. Try again later.`;
  }

  #getOptions(): { hubUrl: string; fetch: typeof fetch } {
    return {
      hubUrl: this.#endpoint,
      fetch: (url) => this.#get(String(url), {}, AbortSignal.timeout(this.#lookupTimeoutMs)),
    };
  }

  async #get(url: string, headers: RequestHeaders, signal: AbortSignal): Promise<Response> {
    // `fetch` removes the authorization header on a cross-origin redirect.
    const useToken = this.#token && new URL(url).origin === new URL(this.#endpoint).origin;
    const allHeaders = useToken ? { ...headers, authorization: `Bearer ${this.#token}` } : headers;
    const combinedSignal = this.#signal ? AbortSignal.any([this.#signal, signal]) : signal;
    const response = await this.fetch(url, allHeaders, combinedSignal);
    if (response.ok) return response;
    await response.body?.cancel();
    throw new HubHttpError(response.status, response.headers.get("x-error-code"));
  }
}
