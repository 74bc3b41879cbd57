/** The variants that passed the self-test, per GPU model, driver and build. */
import { hash } from "node:crypto";
import { existsSync } from "node:fs";
import { glob, mkdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";
import { z } from "zod";
import type { Device } from "../addon/load.js";
import { listVariants } from "../addon/variants.js";
import { version } from "../common/version.js";

const DRIVER_VERSION_PATH = "/proc/driver/nvidia/version";

const sizeSchema = z.int().min(1);
const variantValuesSchema = z.record(z.string(), z.number());

const keySchema = z.object({
  dtype: z.enum(["float32", "bfloat16"]),
  shape: z.object({
    hiddenSize: sizeSchema,
    intermediateSize: sizeSchema,
    numAttentionHeads: sizeSchema,
    numKeyValueHeads: sizeSchema,
    headDim: sizeSchema,
    headNorms: z.boolean(),
  }),
  /** The values that the autotuner was not allowed to change. */
  fixed: variantValuesSchema,
});
const entrySchema = keySchema.extend({ variants: variantValuesSchema });

type CacheKey = z.output<typeof keySchema>;
type CacheEntry = z.output<typeof entrySchema>;
/** The dimensions that select a kernel's code path. */
export type KernelShape = CacheKey["shape"];

function hashJson(value: unknown): string {
  return hash("sha256", JSON.stringify(value)).slice(0, 16);
}

/** A missing or corrupt entry is a cache miss. */
function readEntry(filePath: string): Promise<CacheEntry | undefined> {
  return readFile(filePath, "utf8")
    .then((text) => entrySchema.parse(JSON.parse(text)))
    .catch(() => undefined);
}

export class VariantCache {
  static async open({ addonPath, info }: Device): Promise<VariantCache> {
    const identity = [
      version,
      hash("sha256", await readFile(addonPath)),
      existsSync(DRIVER_VERSION_PATH) && (await readFile(DRIVER_VERSION_PATH, "utf8")),
      info.name,
      info.details,
      listVariants(info),
    ];
    const cacheHome = process.env.XDG_CACHE_HOME || join(homedir(), ".cache");
    return new VariantCache(join(cacheHome, "cerl", "kernels", hashJson(identity)));
  }

  private constructor(readonly directory: string) {}

  getFilePath(key: CacheKey): string {
    return join(this.directory, `${hashJson(keySchema.parse(key))}.json`);
  }

  read(key: CacheKey): Promise<CacheEntry | undefined> {
    return readEntry(this.getFilePath(key));
  }

  async list(): Promise<CacheEntry[]> {
    const fileNames = await Array.fromAsync(glob("*.json", { cwd: this.directory }));
    const entries = fileNames.sort().map((name) => readEntry(join(this.directory, name)));
    return (await Promise.all(entries)).filter((entry) => entry !== undefined);
  }

  /** Atomic, and safe when several processes write one entry. */
  async write(entry: CacheEntry): Promise<void> {
    const filePath = this.getFilePath(entry);
    const temporaryPath = `${filePath}.${crypto.randomUUID()}`;
    await mkdir(this.directory, { recursive: true });
    await writeFile(temporaryPath, `${JSON.stringify(entrySchema.parse(entry), null, 2)}\n`);
    await rename(temporaryPath, filePath);
  }

  clear(): Promise<void> {
    return rm(this.directory, { recursive: true, force: true });
  }
}
