/** Kernel variants affect speed. Their results differ only by rounding error. */
import { CerlError } from "../common/errors.js";
import type { DeviceInfo, KernelVariant, NativeEngine } from "./types.js";

/** Keyed by variant name. */
export type VariantValues = Readonly<Record<string, number>>;

const workloads = ["smallDecode", "largeDecode", "prefill"] as const;

/** The attention planner's variants. For a back end's variants, see cuda/variants.h. */
const PLANNER_VARIANTS: readonly KernelVariant[] = [
  // The fraction of the back end's tile that the rows of one item may fill.
  { name: "tile_scale", values: [0.25, 0.5, 1], defaultValue: 1, workloads },
  // The number of items into which keys are split, as a multiple of the back end's request.
  { name: "split_scale", values: [0.5, 1, 2, 4], defaultValue: 1, workloads },
  // The page count up to which keys are not split, since merging would outweigh the speedup.
  { name: "split_pages", values: [4, 8, 16], defaultValue: 8, workloads },
  // 1 starts the longest items first, which balances the load across the device's workers.
  { name: "longest_first", values: [0, 1], defaultValue: 0, workloads },
];

export function listVariants(info: DeviceInfo): KernelVariant[] {
  return [...info.variants, ...PLANNER_VARIANTS];
}

/** A value for each of the device's variants: the one in `values` if valid, or else the default. */
export function completeVariants(info: DeviceInfo, values: VariantValues = {}): VariantValues {
  return Object.fromEntries(
    listVariants(info).map(({ name, defaultValue, values: validValues }) => [
      name,
      validValues.includes(values[name]) ? values[name] : defaultValue,
    ]),
  );
}

function parseValue({ values }: KernelVariant, text: string, source: string): number {
  if (values.map(String).includes(text)) return Number(text);
  throw new CerlError(`${source} is "${text}". Expected one of ${values.join(", ")}, or unset it.`);
}

/** The variants that environment variables set: CERL_TILE_SCALE for `tile_scale`, and so on. */
export function readVariantOverrides(info: DeviceInfo): VariantValues {
  return Object.fromEntries(
    listVariants(info).flatMap((variant) => {
      const variableName = `CERL_${variant.name.toUpperCase()}`;
      const text = process.env[variableName];
      return text ? [[variant.name, parseValue(variant, text, variableName)]] : [];
    }),
  );
}

/** Parses the `kernel_variants` option. Variants that it omits get their defaults. */
export function parseVariants(info: DeviceInfo, text: string): VariantValues {
  const variants = listVariants(info);
  const assignments = text === "default" ? [] : text.split(",");
  const entries = assignments.map((assignment) => {
    const [name, ...value] = assignment.split("=").map((part) => part.trim());
    const variant = variants.find((candidate) => candidate.name === name);
    if (variant) return [name, parseValue(variant, value.join("="), `${name} in kernel_variants`)];
    throw new CerlError(
      `kernel_variants names "${name}", which ${info.name} does not have. Expected "default", ` +
        `or name=value pairs for ${variants.map((candidate) => candidate.name).join(", ")}.`,
    );
  });
  return completeVariants(info, Object.fromEntries(entries));
}

/** Formats `values` in the syntax of the `kernel_variants` option. */
export function formatVariants(values: VariantValues): string {
  return Object.entries(values)
    .map(([name, value]) => `${name}=${value}`)
    .join();
}

export function applyVariants(
  nativeEngine: NativeEngine,
  info: DeviceInfo,
  values: VariantValues,
): Promise<void> {
  return nativeEngine.selectVariants({
    values: Int32Array.from(info.variants, ({ name }) => values[name]),
  });
}
