import { closeSync, existsSync, globSync, openSync } from "node:fs";

/** WSL 2 exposes the driver's library in place of device files. */
const WSL_DRIVER_PATH = "/usr/lib/wsl/lib/libcuda.so.1";

/** Opening `devicePath` fails with EPERM if the job's cgroup was not allocated that GPU. */
function isGpuAllocated(devicePath: string): boolean {
  try {
    closeSync(openSync(devicePath, "r"));
    return true;
  } catch (error) {
    return (error as NodeJS.ErrnoException).code !== "EPERM";
  }
}

/** Whether this process has an NVIDIA GPU. Needs neither the CUDA addon nor a working driver. */
export function isGpuPresent(): boolean {
  if (/^(-1|NoDevFiles)?$/.test(process.env.CUDA_VISIBLE_DEVICES?.trim() ?? "0")) return false;
  return globSync("/dev/nvidia[0-9]*").some(isGpuAllocated) || existsSync(WSL_DRIVER_PATH);
}
