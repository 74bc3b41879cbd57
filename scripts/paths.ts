import { join } from "node:path";

/** The repository's root, relative to dist/scripts. */
export const ROOT = join(import.meta.dirname, "../..");
export const BUILD_DIRECTORY = join(ROOT, "build");
