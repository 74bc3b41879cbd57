// Finds a compatible CUDA toolkit, or installs NVIDIA's wheels into build/cuda-toolkit.
import { copyFileSync, existsSync, readFileSync, symlinkSync } from "node:fs";
import { delimiter, join } from "node:path";
import { installWheels, isVersionAtLeast, tryRunCommand } from "./distribution.js";
import { BUILD_DIRECTORY, ROOT } from "./paths.js";

const MIN_NVCC_VERSION = "13.5";
const REQUIREMENTS_PATH = join(ROOT, "cuda/requirements.txt");
const WHEEL_DIRECTORY = join(BUILD_DIRECTORY, "cuda-toolkit");
/** The wheels lack the unversioned library names that CMake searches for. */
const LINKED_LIBRARIES = ["cudart", "cublas", "cublasLt", "nvrtc", "cupti"];

/** Whether `nvccPath` is at least `MIN_NVCC_VERSION`, accepts `hostCompiler` and finds cuBLAS. */
function isNvccCompatible(nvccPath: string, hostCompiler: string): boolean {
  const release = tryRunCommand(nvccPath, ["--version"])?.match(/release \S+/)?.[0];
  const probe = ["-ccbin", hostCompiler, "-E", "-include", "cublas_v2.h", "-x", "cu", "/dev/null"];
  return (
    isVersionAtLeast(release, MIN_NVCC_VERSION) && tryRunCommand(nvccPath, probe) !== undefined
  );
}

function installToolkit(): string {
  const toolkitDirectory = join(WHEEL_DIRECTORY, "nvidia/cu13");
  // Written last, so it marks a complete install of exactly these versions.
  const stampPath = join(WHEEL_DIRECTORY, "requirements.txt");
  if (!existsSync(stampPath) || !readFileSync(stampPath).equals(readFileSync(REQUIREMENTS_PATH))) {
    console.error(`Downloading NVIDIA's compiler and cuBLAS (0.6 GB) into ${WHEEL_DIRECTORY}...`);
    installWheels(["--requirement", REQUIREMENTS_PATH], WHEEL_DIRECTORY);
    for (const name of LINKED_LIBRARIES) {
      symlinkSync(`lib${name}.so.13`, join(toolkitDirectory, `lib/lib${name}.so`));
    }
    copyFileSync(REQUIREMENTS_PATH, stampPath);
  }
  return join(toolkitDirectory, "bin/nvcc");
}

/** Returns CUDACXX if set, else the first compatible installed nvcc, else a downloaded nvcc. */
export function findOrInstallNvcc(hostCompiler: string): string {
  const { CUDACXX, CUDA_HOME, PATH = "" } = process.env;
  if (CUDACXX) {
    if (isNvccCompatible(CUDACXX, hostCompiler)) return CUDACXX;
    throw new Error(
      `CUDACXX is "${CUDACXX}". Expected nvcc ${MIN_NVCC_VERSION} or later, with cuBLAS, that ` +
        `accepts the host compiler "${hostCompiler}". Unset CUDACXX to download one.`,
    );
  }
  const directories = [
    ...(CUDA_HOME ? [join(CUDA_HOME, "bin")] : []),
    ...PATH.split(delimiter),
    "/usr/local/cuda/bin",
  ];
  const installedNvccPath = directories
    .map((directory) => join(directory, "nvcc"))
    .find((nvccPath) => existsSync(nvccPath) && isNvccCompatible(nvccPath, hostCompiler));
  return installedNvccPath ?? installToolkit();
}
