import { execFile } from "node:child_process";
import { cp, mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import test from "ava";
import { getBuiltAddonPath, getPlatformName } from "../../dist/lib/addon/locate.js";
import { parseLinkedLibraries } from "../../dist/scripts/libraries.js";
import { createTempDirectory } from "../support/cli.js";

const NAME = `cerl-${getPlatformName("cpu")}`;

/** Creates a project in which version 1.0.0 of the loader is installed. */
async function createProject(t) {
  const modules = join(await createTempDirectory(t), "node_modules");
  const root = join(modules, "cerl");
  for (const part of ["dist/lib/addon", "dist/lib/common"]) {
    await cp(part, join(root, part), { recursive: true });
  }
  await writeFile(join(root, "package.json"), '{"version": "1.0.0", "type": "module"}');
  return {
    root,
    async addPlatformPackage(version) {
      await mkdir(join(modules, NAME));
      await cp(getBuiltAddonPath("cpu"), join(modules, NAME, "addon.node"));
      const manifest = JSON.stringify({ version, main: "addon.node" });
      await writeFile(join(modules, NAME, "package.json"), manifest);
    },
    async readDevices() {
      const code = `import("./dist/lib/addon/diagnose.js").then(({ diagnose }) =>
        console.log(JSON.stringify(diagnose().devices)))`;
      const { stdout } = await promisify(execFile)(process.execPath, ["-e", code], { cwd: root });
      return JSON.parse(stdout);
    },
  };
}

test("loads the platform package, and reports CUDA as a separate package", async (t) => {
  const { addPlatformPackage, readDevices } = await createProject(t);
  await addPlatformPackage("1.0.0");
  const [cpu, cuda] = await readDevices();
  t.true(cpu.available);
  t.true(cuda.problem.includes(`npm install ./${NAME}-cuda-1.0.0.tgz`));
});

test("a missing or outdated platform package is reported with the tarball to install", async (t) => {
  const { addPlatformPackage, readDevices } = await createProject(t);
  t.true((await readDevices())[0].problem.includes(`npm install ./${NAME}-1.0.0.tgz`));
  await addPlatformPackage("0.9.0");
  t.regex((await readDevices())[0].problem, /is version 0\.9\.0, and cerl is 1\.0\.0/);
});

test("a local build takes precedence over a platform package", async (t) => {
  const { root, addPlatformPackage, readDevices } = await createProject(t);
  await addPlatformPackage("0.9.0");
  await cp(getBuiltAddonPath("cpu"), join(root, "build/cpu/Release/cerl.node"));
  t.true((await readDevices())[0].available);
});

test("an unbuilt clone reports the build command", async (t) => {
  const { root, readDevices } = await createProject(t);
  await writeFile(join(root, "CMakeLists.txt"), "");
  const [cpu, cuda] = await readDevices();
  t.regex(cpu.problem, /npm run setup/);
  t.regex(cuda.problem, /npm run build:cuda/);
});

test("parseLinkedLibraries lists every library except libc, and throws for a missing one", (t) => {
  const linked = `\tlinux-vdso.so.1 (0x00007f00)
\tlibcublas.so.13 => /my toolkit/libcublas.so.13 (0x00007f01)
\tlibstdc++.so.6 => /lib/libstdc++.so.6 (0x00007f02)
\tlibc.so.6 => /lib/libc.so.6 (0x00007f03)
\t/lib64/ld-linux-x86-64.so.2 (0x00007f04)
`;
  t.deepEqual(
    [...parseLinkedLibraries(linked)],
    [
      ["libcublas.so.13", "/my toolkit/libcublas.so.13"],
      ["libstdc++.so.6", "/lib/libstdc++.so.6"],
    ],
  );
  t.throws(() => parseLinkedLibraries("\tlibgomp.so.1 => not found\n"), {
    message: /libgomp\.so\.1/,
  });
});
