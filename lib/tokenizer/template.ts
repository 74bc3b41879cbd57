import { Environment, Interpreter, Template } from "@huggingface/jinja";
import { CerlError, getErrorMessage } from "../common/errors.js";
import { MEBIBYTE } from "../hub/files.js";

const MAX_SOURCE_LENGTH = MEBIBYTE;
const MAX_RANGE = 100_000;
const MAX_RENDER_MS = 2000;
/** The timeout applies only above this cost, so a suspended process does not time out below it. */
const MAX_UNTIMED_COST = 200_000;
/** The maximum size of a value is `BASE_MAX_SIZE + SIZE_PER_INPUT * inputSize`. */
const BASE_MAX_SIZE = MEBIBYTE;
const INPUT_SIZE_FACTOR = 4;

/** A runtime value of @huggingface/jinja. `value` is the underlying string, array or map. */
interface RuntimeValue {
  value: unknown;
}

const timeTemplate = new Template("{{ strftime_now(format) }}");

function createRange(...bounds: number[]): number[] {
  const [start, stop, step = 1] = bounds.length === 1 ? [0, bounds[0]] : bounds;
  const length = Math.max(Math.ceil((stop - start) / step), 0);
  if (!(length <= MAX_RANGE)) throw new Error(`range() is over the limit of ${MAX_RANGE} items`);
  return Array.from({ length }, (_, index) => start + index * step);
}

/** @huggingface/jinja installs its globals only in its unbounded interpreter. */
const GLOBALS = new Environment();
for (const [name, value] of Object.entries({
  true: true,
  True: true,
  false: false,
  False: false,
  none: null,
  None: null,
  range: createRange,
  strftime_now: (format: string) => timeTemplate.render({ format }),
  raise_exception: (message: string) => {
    throw new Error(message);
  },
})) {
  GLOBALS.set(name, value);
}

/** Measures every evaluated value to bound the template's memory and run time. */
class BoundedInterpreter extends Interpreter {
  // The package's declarations of this class do not resolve under Node's module rules.
  declare run: (program: unknown) => { value: string };
  readonly #maxSize: number;
  #cost = 0;
  #deadline: number | undefined;

  constructor(environment: unknown, maxSize: number) {
    super(environment);
    this.#maxSize = maxSize;
  }

  evaluate(statement: unknown, environment: unknown): RuntimeValue {
    const result: RuntimeValue = super.evaluate(statement, environment);
    this.#cost += this.#measureSize(result, 0);
    if (this.#cost > MAX_UNTIMED_COST) {
      this.#deadline ??= performance.now() + MAX_RENDER_MS;
      if (performance.now() > this.#deadline) {
        throw new Error(`rendering exceeded the limit of ${MAX_RENDER_MS / 1000} seconds`);
      }
    }
    return result;
  }

  #measureSize({ value }: RuntimeValue, initialSize: number): number {
    let size = initialSize + 1 + (typeof value === "string" ? value.length : 0);
    if (Array.isArray(value) || value instanceof Map) {
      for (const item of value.values()) size = this.#measureSize(item, size);
    }
    if (size <= this.#maxSize) return size;
    throw new Error(`the output is over the limit of ${this.#maxSize} characters`);
  }
}

/** `inputSize` is the total number of characters in `variables`. */
export type RenderFunction = (variables: Record<string, unknown>, inputSize: number) => string;

/** The template is interpreted, without access to files, the network or JavaScript. */
export function compileTemplate(source: string, sourceLocation: string): RenderFunction {
  const wrapErrors = <Result>(callback: () => Result): Result => {
    try {
      return callback();
    } catch (error) {
      throw new CerlError(`${sourceLocation} failed: ${getErrorMessage(error)}`);
    }
  };
  if (source.length > MAX_SOURCE_LENGTH) {
    throw new CerlError(`${sourceLocation} is over the limit of ${MAX_SOURCE_LENGTH} characters.`);
  }
  // Python's Jinja normalizes line endings to "\n".
  const { parsed } = wrapErrors(() => new Template(source.replace(/\r\n?/g, "\n")));
  return (variables, inputSize) =>
    wrapErrors(() => {
      const environment = new Environment(GLOBALS);
      for (const [name, value] of Object.entries(variables)) environment.set(name, value);
      const maxSize = BASE_MAX_SIZE + INPUT_SIZE_FACTOR * inputSize;
      return new BoundedInterpreter(environment, maxSize).run(parsed).value;
    });
}
