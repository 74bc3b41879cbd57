import fs from "node:fs";
import { syncBuiltinESMExports } from "node:module";

const OPERATIONS = ["mkdir", "open", "readdir", "rename", "rm", "writeFile"];
const HANDLE_OPERATIONS = ["sync", "datasync"];

const probe = await fs.promises.open(process.execPath);
const handleMethods = Object.getPrototypeOf(probe);
await probe.close();

export function createDiskFullError(syscall) {
  const error = new Error(`ENOSPC: no space left on device, ${syscall}`);
  return Object.assign(error, { code: "ENOSPC", syscall });
}

/**
 * Calls `before(name, args)` prior to each save-related file operation in this process. If it
 * throws, the operation fails. Returns a function that removes the interception.
 */
export function interceptFiles(before) {
  const targets = [
    ...OPERATIONS.map((name) => [fs.promises, name]),
    ...HANDLE_OPERATIONS.map((name) => [handleMethods, name]),
  ];
  const restorers = targets.map(([owner, name]) => {
    const original = owner[name];
    owner[name] = async function (...args) {
      before(name, args);
      return original.apply(this, args);
    };
    return () => Object.assign(owner, { [name]: original });
  });
  syncBuiltinESMExports();
  return () => {
    for (const restore of restorers) restore();
    syncBuiltinESMExports();
  };
}
