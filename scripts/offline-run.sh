#!/bin/sh
# The offline bundle's `run`: the bundle's Node and C++ libraries, with this machine's cuBLAS.
set -eu
bundle=$(cd "$(dirname "$0")" && pwd)
nvcc=$(readlink -f "$(command -v nvcc || echo /usr/local/cuda/bin/nvcc)" || true)
toolkit=${CUDA_HOME:-${nvcc%/bin/nvcc}}
export PATH="$bundle/bin:$PATH${toolkit:+:$toolkit/bin}"
export LD_LIBRARY_PATH="$bundle/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
for directory in lib64 lib "targets/$(uname -m)-linux/lib" extras/CUPTI/lib64; do
  LD_LIBRARY_PATH="$LD_LIBRARY_PATH${toolkit:+:$toolkit/$directory}"
done
exec node "$bundle/dist/scripts/offline-run.js" "$@"
