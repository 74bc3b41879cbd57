import { createHash } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { connect } from "node:net";
import { pipeline } from "node:stream";
import { createTempDirectory } from "../support/cli.js";

const computeDigest = (algorithm, ...parts) =>
  createHash(algorithm)
    .update(Buffer.concat(parts.map((part) => Buffer.from(part))))
    .digest("hex");

function createEntry(path, content) {
  const size = Buffer.byteLength(content);
  const lfs = path.endsWith(".safetensors")
    ? { oid: computeDigest("sha256", content), size }
    : undefined;
  return { type: "file", path, size, oid: computeDigest("sha1", `blob ${size}\0`, content), lfs };
}

async function startServer(t, handle) {
  const server = createServer(handle).listen(0, "127.0.0.1");
  await once(server, "listening");
  const stopServer = () => {
    server.close();
    server.closeAllConnections();
  };
  t.teardown(stopServer);
  return { url: `http://127.0.0.1:${server.address().port}`, server, stop: stopServer };
}

/** Starts a proxy that tunnels to loopback ports and records each CONNECT target. */
export async function startMockProxy(t) {
  const { url, server } = await startServer(t);
  const tunnels = [];
  server.on("connect", (request, client) => {
    tunnels.push(request.url);
    const target = connect(Number(request.url.split(":")[1]), "127.0.0.1");
    client.write("HTTP/1.1 200 OK\r\n\r\n");
    pipeline(client, target, client, () => {});
  });
  return { url, tunnels };
}

/**
 * Starts a loopback hub in which every repository contains `files`, and points `process.env` at it
 * and at an empty cache. Like the real hub, it redirects downloads to another origin.
 */
export async function startMockHub(t, files) {
  const hub = {
    files,
    commit: "a".repeat(40),
    requests: [],
    downloads: [],
    /** If set, the `[status, errorCode]` of every API response. */
    apiError: undefined,
    /** Error statuses for the next download requests. */
    storageErrors: [],
    send: (response, bytes) => response.end(bytes),
    supportsRanges: true,
  };
  const storage = await startServer(t, ({ url, headers }, response) => {
    if (hub.storageErrors.length > 0) return response.writeHead(hub.storageErrors.shift()).end();
    const path = decodeURIComponent(url.slice(1));
    hub.downloads.push({ path, ...headers });
    const start = hub.supportsRanges ? Number(/\d+/.exec(headers.range ?? "0")) : 0;
    const bytes = Buffer.from(hub.files[path]).subarray(start);
    response.writeHead(start > 0 ? 206 : 200, { "content-length": bytes.length });
    return hub.send(response, bytes, path);
  });
  const api = await startServer(t, ({ url, headers }, response) => {
    hub.requests.push({ url, ...headers });
    const file = /\/resolve\/\w+\/(.+)/.exec(url)?.[1];
    if (hub.apiError)
      response.writeHead(hub.apiError[0], { "x-error-code": hub.apiError[1] }).end();
    else if (file) response.writeHead(302, { location: `${storage.url}/${file}` }).end();
    else if (url.includes("/revision/")) response.end(JSON.stringify({ sha: hub.commit }));
    else
      response.end(JSON.stringify(Object.entries(hub.files).map((file) => createEntry(...file))));
  });
  for (const name of Object.keys(process.env)) {
    if (/^(HF|TRANSFORMERS)_|_proxy$/i.test(name)) delete process.env[name];
  }
  process.env.HF_ENDPOINT = api.url;
  process.env.HF_HOME = await createTempDirectory(t);
  return Object.assign(hub, { home: process.env.HF_HOME, stop: api.stop });
}
