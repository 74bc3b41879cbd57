/** Sets environment variables until the test ends, so the test must be serial. */
export function setEnvironment(t, variables) {
  for (const [name, value] of Object.entries(variables)) {
    const previous = process.env[name];
    t.teardown(() => {
      if (previous === undefined) delete process.env[name];
      else process.env[name] = previous;
    });
    process.env[name] = value;
  }
}
