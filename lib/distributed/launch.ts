/** Initializes the process group of a job started by `mpirun` or `srun`. */
import { hostname } from "node:os";
import { deserialize, serialize } from "node:v8";
import { loadDevice } from "../addon/load.js";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { type AllGather, ProcessGroup } from "../common/process-group.js";

/**
 * Launcher environment variables. `mpirun` takes precedence because under Slurm it starts its
 * daemons with `srun`. The last entry detects MPICH, in order to report it as unsupported.
 */
const LAUNCHERS = [
  { worldSize: "OMPI_COMM_WORLD_SIZE", localRank: "OMPI_COMM_WORLD_LOCAL_RANK" },
  { worldSize: "SLURM_STEP_NUM_TASKS", localRank: "SLURM_LOCALID" },
  { worldSize: "PMI_SIZE", localRank: "MPI_LOCALRANKID" },
];

export interface LaunchConfig {
  worldSize: number;
  localRank: number;
  /** Name of the environment variable that specified `worldSize`. */
  variable: string;
}

export interface DistributedJob {
  ranks: ProcessGroup;
  /** Blocks until every rank has called it. */
  finish(): Promise<void>;
  /** Terminates all ranks immediately, including this one. */
  abort(exitCode: number): void;
}

/** Returns undefined for a single process. */
export function detectLaunch(env: NodeJS.ProcessEnv = process.env): LaunchConfig | undefined {
  const launcher = LAUNCHERS.find(({ worldSize }) => env[worldSize] !== undefined);
  if (!launcher) return undefined;
  const worldSize = Number(env[launcher.worldSize]);
  const localRank = Number(env[launcher.localRank] ?? 0);
  return worldSize > 1 ? { worldSize, localRank, variable: launcher.worldSize } : undefined;
}

/** Returns the rank's CUDA_VISIBLE_DEVICES. Slurm may already have restricted it to one GPU. */
export function selectVisibleDevice(localRank: number, visibleDevices: string | undefined): string {
  if (visibleDevices === undefined) return String(localRank);
  const gpuIds = visibleDevices.split(",");
  return gpuIds.length === 1 ? visibleDevices : (gpuIds[localRank] ?? "");
}

/** Must be called once per process, before any GPU is used. */
export async function initProcessGroup(launchConfig: LaunchConfig): Promise<DistributedJob> {
  const { worldSize, localRank, variable } = launchConfig;
  const { env } = process;
  // MPI may initialize CUDA, which reads this variable only once.
  env.CUDA_VISIBLE_DEVICES = selectVisibleDevice(localRank, env.CUDA_VISIBLE_DEVICES);
  const native = new (loadDevice("cpu").addon.NativeRanks)();
  const rank = await native.start().catch((cause: unknown) => {
    throw new CerlError(`Cannot join the ${worldSize} ranks: ${getErrorMessage(cause)}`, { cause });
  });
  const allGather: AllGather = async (message) =>
    (await native.gather({ bytes: serialize(message) })).map((bytes) => deserialize(bytes));

  const hostnames = await allGather(hostname());
  if (hostnames.length !== worldSize) {
    await native.finish();
    throw new CerlError(
      `${variable} is ${worldSize}, but Open MPI joined ${hostnames.length} of those processes. Start ` +
        `them with Open MPI's \`mpirun\` or with \`srun --mpi=pmix\`, or unset ${variable} to ` +
        "run a single process.",
    );
  }
  // A `reward_command` subprocess may also run cerl, and must not join the process group.
  for (const launcher of LAUNCHERS) delete env[launcher.worldSize];
  const localWorldSize = hostnames.filter((host) => host === hostnames[rank]).length;
  return {
    ranks: new ProcessGroup(rank, worldSize, localWorldSize, allGather),
    finish: () => native.finish(),
    abort: (code) => native.abort({ code }),
  };
}
