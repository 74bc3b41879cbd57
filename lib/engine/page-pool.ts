import { PAGE_TOKENS } from "../addon/types.js";

export function countPages(tokenCount: number): number {
  return Math.ceil(tokenCount / PAGE_TOKENS);
}

/** Allocates page indices. Reuses freed pages first, so unused memory stays uncommitted. */
export class PagePool {
  readonly #freeList: number[] = [];
  #nextUnusedIndex = 0;
  /** The maximum of `used` so far. */
  peak = 0;

  constructor(readonly size: number) {}

  get used(): number {
    return this.#nextUnusedIndex - this.#freeList.length;
  }

  get free(): number {
    return this.size - this.used;
  }

  allocate(): number {
    if (this.free === 0) throw new Error("PagePool.allocate: all pages are in use");
    const pageIndex = this.#freeList.pop() ?? this.#nextUnusedIndex++;
    this.peak = Math.max(this.peak, this.used);
    return pageIndex;
  }

  release(pages: readonly number[]): void {
    for (let index = pages.length - 1; index >= 0; index--) this.#freeList.push(pages[index]);
  }
}
