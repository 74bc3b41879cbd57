/** A path of segments, as token ids. It owns no pages: its KV is looked up by content. */
export interface Context {
  readonly parent: Context | undefined;
  readonly ids: readonly number[];
  /** The token count of the entire path. */
  readonly length: number;
}

export const EMPTY_CONTEXT: Context = { parent: undefined, ids: [], length: 0 };

export function extendContext(context: Context, ids: readonly number[]): Context {
  return ids.length === 0 ? context : { parent: context, ids, length: context.length + ids.length };
}

/** Returns the token ids of each segment of `context`, root first. */
export function getSegments(context: Context): (readonly number[])[] {
  const segments = [];
  for (let node = context; node.parent; node = node.parent) segments.push(node.ids);
  return segments.reverse();
}

export function getTokenIds(context: Context): number[] {
  return ([] as number[]).concat(...getSegments(context));
}

/** The length of the common prefix of `left.slice(offset)` and `right`. */
export function countCommonPrefix(
  left: ArrayLike<number>,
  right: ArrayLike<number>,
  offset = 0,
): number {
  const limit = Math.min(left.length - offset, right.length);
  let length = 0;
  while (length < limit && left[offset + length] === right[length]) length++;
  return length;
}
