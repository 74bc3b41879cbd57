import { availableParallelism } from "node:os";
import { getErrorMessage } from "../common/errors.js";
import { version } from "../common/version.js";
import { type DeviceKind, getFastestDtype, loadDevice } from "./load.js";
import type { Dtype } from "./types.js";

export type DeviceReport = { kind: DeviceKind } & (
  | { available: false; problem: string }
  | {
      available: true;
      name: string;
      details: string;
      total_bytes: number;
      free_bytes: number;
      dtype: Dtype;
    }
);

function inspectDevice(kind: DeviceKind): DeviceReport {
  try {
    const device = loadDevice(kind);
    const { name, details, totalBytes: total_bytes, freeBytes: free_bytes } = device.info;
    const dtype = getFastestDtype(device);
    return { kind, available: true, name, details, total_bytes, free_bytes, dtype };
  } catch (error) {
    return { kind, available: false, problem: getErrorMessage(error) };
  }
}

export function diagnose() {
  return {
    cerl: version,
    node: process.versions.node,
    platform: `${process.platform}-${process.arch}`,
    cores: availableParallelism(),
    devices: [inspectDevice("cpu"), inspectDevice("cuda")],
  };
}
