import { createHash, timingSafeEqual } from "node:crypto";
import { BlockList, isIPv6 } from "node:net";
import type { MiddlewareHandler } from "hono";
import { ApiError } from "./errors.js";

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet("127.0.0.0", 8);
LOOPBACK.addAddress("::1", "ipv6");

/** Accepts no hostname except localhost, because a domain's owner controls its DNS resolution. */
export function isLoopback(host: string): boolean {
  const address = host.replace(/^\[(.*)\]$/, "$1").toLowerCase();
  return address === "localhost" || LOOPBACK.check(address, isIPv6(address) ? "ipv6" : "ipv4");
}

function computeDigest(text: string): Buffer {
  return createHash("sha256").update(text).digest();
}

export function requireApiKey(apiKey: string): MiddlewareHandler {
  const expectedDigest = computeDigest(apiKey);
  return (context, next) => {
    const token = /^Bearer +(.*)$/i.exec(context.req.header("authorization") ?? "")?.[1] ?? "";
    if (timingSafeEqual(computeDigest(token), expectedDigest)) return next();
    const message = "Expected this server's API key, as `Authorization: Bearer KEY`.";
    throw new ApiError(401, message, "invalid_api_key");
  };
}

/** A web page can send requests to loopback, but cannot set the Host and Origin headers. */
export const requireLocalClient: MiddlewareHandler = (context, next) => {
  const { host, origin } = context.req.header();
  const serverOrigin = `http://${host}`;
  if (!URL.canParse(serverOrigin) || !isLoopback(new URL(serverOrigin).hostname)) {
    const message = "Without an API key, Host must be a loopback address. Set api_key.";
    throw new ApiError(403, message, "host_not_allowed");
  }
  if (origin !== undefined && origin !== serverOrigin) {
    throw new ApiError(403, "Cross-origin requests are not allowed.", "origin_not_allowed");
  }
  return next();
};
