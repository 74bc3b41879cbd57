import { createRequire } from "node:module";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { isGpuPresent } from "./gpu-presence.js";
import { type DeviceKind, locateAddon } from "./locate.js";
import type { Addon, DeviceInfo, Dtype } from "./types.js";

export type { DeviceKind };

export interface Device {
  kind: DeviceKind;
  addon: Addon;
  addonPath: string;
  info: DeviceInfo;
}

export function loadDevice(kind: DeviceKind, addonPath = locateAddon(kind)): Device {
  try {
    const addon: Addon = createRequire(import.meta.url)(addonPath);
    return { kind, addon, addonPath, info: addon.describeDevice() };
  } catch (cause) {
    throw new CerlError(`Cannot use the ${kind} back end: ${getErrorMessage(cause)}`, { cause });
  }
}

export function getFastestDtype(device: Device): Dtype {
  return device.info.fastBfloat16 ? "bfloat16" : "float32";
}

/** `auto` selects the CPU only on a machine without a GPU. */
export function chooseDevice(requestedKind: DeviceKind | "auto"): Device {
  if (requestedKind !== "auto") return loadDevice(requestedKind);
  try {
    return loadDevice("cuda");
  } catch (cause) {
    if (!isGpuPresent()) return loadDevice("cpu");
    throw new CerlError(
      `This machine has an NVIDIA GPU, which device "auto" selects. ${getErrorMessage(cause)}\n` +
        "To compute on the CPU, pass --device cpu.",
      { cause },
    );
  }
}
