import { PAGE_TOKENS } from "../addon/types.js";
import { type Context, countCommonPrefix, getSegments } from "./context.js";
import { countPages, type PagePool } from "./page-pool.js";

/** Contiguous tokens with one parent. Segments share no pages, so a fork is zero-copy. */
export class Segment {
  pages: number[] = [];
  /** The length of the prefix of `ids` whose KV is in `pages`. */
  numComputedTokens = 0;
  /** The number of open segments in this subtree. */
  refCount = 0;
  /** Closed children, keyed by the token ids of their first page. */
  children: Map<string, Segment> | undefined;
  /** The key in `parent.children`; empty while the segment is open. */
  key = "";

  constructor(
    public parent: Segment | undefined,
    public ids: readonly number[],
    /** The position of its first token. */
    public start: number,
  ) {}

  get end(): number {
    return this.start + this.ids.length;
  }
}

function computeKey(ids: readonly number[], offset = 0): string {
  return ids.slice(offset, offset + PAGE_TOKENS).join();
}

/**
 * The KV cache and prefix cache. An open segment is being sampled and pins its ancestors. Unpinned
 * segments are idle and are evicted in LRU order.
 */
export class SegmentTree {
  readonly root = new Segment(undefined, [], 0);
  /** In LRU order. A child always precedes its parent. */
  readonly #idleSegments = new Set<Segment>();
  #idlePageCount = 0;

  constructor(
    readonly pool: PagePool,
    readonly maxIdlePages: number,
  ) {}

  /** The number of free or evictable pages. */
  get availablePageCount(): number {
    return this.pool.free + this.#idlePageCount;
  }

  /** Opens a segment under `context` if `watermarkPageCount` then remain available. `ids` may grow. */
  open(context: Context, ids: readonly number[], watermarkPageCount: number): Segment | undefined {
    let parent = this.root;
    for (const segmentIds of getSegments(context)) {
      const { segment, matchedCount } = this.#matchPrefix(parent, segmentIds);
      parent = segment;
      if (matchedCount < segmentIds.length) {
        parent = new Segment(segment, segmentIds.slice(matchedCount), segment.end);
        this.#attachSegment(parent);
      }
    }
    const openSegment = new Segment(parent, ids, parent.end);
    const path = this.#getPath(openSegment);
    let requiredPageCount = watermarkPageCount;
    for (const segment of path) {
      if (this.#idleSegments.delete(segment)) this.#idlePageCount -= segment.pages.length;
      segment.refCount++;
      requiredPageCount += Math.max(0, countPages(segment.ids.length) - segment.pages.length);
    }
    if (requiredPageCount > this.availablePageCount) {
      this.close(openSegment);
      return undefined;
    }
    for (const segment of path) this.reservePages(segment, segment.ids.length);
    return openSegment;
  }

  /** Allocates pages for `tokenCount` tokens of a pinned segment. False if too few remain. */
  reservePages(segment: Segment, tokenCount: number): boolean {
    const requiredPageCount = countPages(tokenCount) - segment.pages.length;
    if (requiredPageCount > this.availablePageCount) return false;
    while (this.pool.free < requiredPageCount) this.#evictOldestSegment();
    for (let count = 0; count < requiredPageCount; count++)
      segment.pages.push(this.pool.allocate());
    return true;
  }

  /** Closes an open segment. The computed KV of `cachedIds` stays in the prefix cache. */
  close(openSegment: Segment, cachedIds?: readonly number[]): void {
    const path = this.#getPath(openSegment).slice(1);
    const parent = openSegment.parent ?? this.root;
    const cached = cachedIds?.length ? this.#cacheSegment(openSegment, parent, cachedIds) : parent;
    this.pool.release(openSegment.pages);
    openSegment.pages = [];
    for (const segment of path) segment.refCount--;
    for (const segment of this.#getPath(cached)) {
      if (segment.refCount === 0) this.#markIdle(segment);
    }
    while (this.#idlePageCount > this.maxIdlePages) this.#evictOldestSegment();
  }

  /** Frees the last segment of `context` and its descendants, unless an open segment pins it. */
  erase(context: Context): void {
    let segment = this.root;
    for (const ids of getSegments(context)) {
      for (let offset = 0; offset < ids.length; offset += segment.ids.length) {
        const child = segment.children?.get(computeKey(ids, offset));
        if (!child || countCommonPrefix(ids, child.ids, offset) < child.ids.length) return;
        segment = child;
      }
    }
    const startPosition = context.length - context.ids.length;
    for (const [index, node] of this.#getPath(segment).entries()) {
      const isShared = index > 0 && (node.children?.size ?? 0) > 0;
      if (node.start < startPosition || node.refCount > 0 || isShared) return;
      this.#removeSubtree(node);
    }
  }

  /** Frees every idle segment. */
  clear(): void {
    for (const segment of this.#idleSegments) this.#removeSubtree(segment);
  }

  /** Returns `segment` and its ancestors, child first, excluding the root. */
  #getPath(segment: Segment): Segment[] {
    const path = [];
    for (let node = segment; node.parent; node = node.parent) path.push(node);
    return path;
  }

  /** Matches the longest cached prefix of `ids`, splitting a segment where they diverge. */
  #matchPrefix(from: Segment, ids: readonly number[]): { segment: Segment; matchedCount: number } {
    let segment = from;
    let matchedCount = 0;
    while (matchedCount < ids.length) {
      const child = segment.children?.get(computeKey(ids, matchedCount));
      if (!child) break;
      const commonCount = countCommonPrefix(ids, child.ids, matchedCount);
      const isExactMatch =
        commonCount === child.ids.length && matchedCount + commonCount === ids.length;
      const length = isExactMatch ? commonCount : commonCount - (commonCount % PAGE_TOKENS);
      segment = length === child.ids.length ? child : this.#splitSegment(child, length);
      matchedCount += length;
    }
    return { segment, matchedCount };
  }

  /** Moves the first `length` tokens, a multiple of the page size, to a new parent of `child`. */
  #splitSegment(child: Segment, length: number): Segment {
    const prefix = new Segment(child.parent, child.ids.slice(0, length), child.start);
    prefix.pages = child.pages.splice(0, length / PAGE_TOKENS);
    prefix.numComputedTokens = Math.min(child.numComputedTokens, length);
    prefix.refCount = child.refCount;
    child.parent = prefix;
    child.ids = child.ids.slice(length);
    child.start += length;
    child.numComputedTokens -= prefix.numComputedTokens;
    this.#attachSegment(prefix);
    this.#attachSegment(child);
    if (this.#idleSegments.has(child)) this.#idleSegments.add(prefix);
    return prefix;
  }

  #attachSegment(segment: Segment): void {
    const parent = segment.parent ?? this.root;
    segment.key = computeKey(segment.ids);
    parent.children ??= new Map();
    parent.children.set(segment.key, segment);
  }

  /** Moves the pages of `opened` that hold uncached tokens of `ids` into the tree. */
  #cacheSegment(opened: Segment, parent: Segment, ids: readonly number[]): Segment {
    const { segment, matchedCount } = this.#matchPrefix(parent, ids);
    if (matchedCount === ids.length) return segment;
    let computedCount = Math.min(opened.numComputedTokens, countCommonPrefix(ids, opened.ids));
    // The last page's hidden state belongs to a truncated token, so recompute the final token.
    if (computedCount < opened.numComputedTokens && computedCount === ids.length) computedCount--;
    const cached = new Segment(segment, ids.slice(matchedCount), segment.end);
    cached.numComputedTokens = Math.max(0, computedCount - matchedCount);
    cached.pages = opened.pages.splice(matchedCount / PAGE_TOKENS, countPages(cached.ids.length));
    this.#attachSegment(cached);
    return cached;
  }

  #markIdle(segment: Segment): void {
    if (!this.#idleSegments.delete(segment)) this.#idlePageCount += segment.pages.length;
    this.#idleSegments.add(segment);
    if (segment.numComputedTokens === 0 && !segment.children?.size) this.#removeSubtree(segment);
  }

  #evictOldestSegment(): void {
    const [oldestSegment] = this.#idleSegments;
    this.#removeSubtree(oldestSegment);
  }

  #removeSubtree(subtreeRoot: Segment): void {
    subtreeRoot.parent?.children?.delete(subtreeRoot.key);
    const subtree = [subtreeRoot];
    for (const segment of subtree) {
      if (segment.children) subtree.push(...segment.children.values());
      this.#idleSegments.delete(segment);
      this.#idlePageCount -= segment.pages.length;
      this.pool.release(segment.pages);
    }
  }
}
