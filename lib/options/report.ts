import { z } from "zod";

export const reportOptions = {
  output: z
    .string()
    .regex(/\.html?$/i, "Expected a file name ending in .html")
    .optional()
    .meta({ path: true })
    .describe("Output file (report.html; inside a single input directory)"),
  title: z.string().optional().describe("Page title"),
};

/** The CLI passes `folders` as positional arguments. */
export const writeReportOptions = {
  folders: z.array(z.string().min(1)).min(1),
  ...reportOptions,
  notes: z.array(z.string()).optional(),
};
