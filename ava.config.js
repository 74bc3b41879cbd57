// `npm test` runs the offline tests. `npm run test:real` runs the checks that need the network,
// Python or a browser, one file at a time.
const real = process.env.npm_lifecycle_event === "test:real" || process.argv.some(isCheck);

function isCheck(argument) {
  return argument.endsWith(".check.js");
}

export default {
  files: [real ? "test/real/*.check.js" : "test/**/*.test.js"],
  ...(real && { concurrency: 1 }),
  // The tests use the CPU, also on a machine with a GPU.
  environmentVariables: { CUDA_VISIBLE_DEVICES: "" },
  workerThreads: false,
  timeout: "15m",
};
