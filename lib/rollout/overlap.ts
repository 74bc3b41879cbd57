/** The length of the longest proper prefix of `marker` that is a suffix of `text`. */
export function countSuffixOverlap(text: string, marker: string): number {
  for (let length = Math.min(text.length, marker.length - 1); length > 0; length--) {
    if (text.endsWith(marker.slice(0, length))) return length;
  }
  return 0;
}
