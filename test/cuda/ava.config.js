// scripts/test-cuda.ts sets CERL_TEST_ADDON and selects a subset of these files.
export default {
  files: ["test/backend/*.test.js", "test/{cuda,cuda-sim}/**/*.check.js"],
  workerThreads: false,
  timeout: "10m",
};
