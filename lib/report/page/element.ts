type Child = Node | string | false | undefined;

/** Strings become text nodes, so model and user text is never parsed as HTML. */
export function createElement<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className = "",
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== false && child !== undefined));
  return node;
}

export function createSection(
  id: string,
  title: string,
  description: string,
  ...children: Child[]
): HTMLElement {
  const header = [createElement("h2", "", title), createElement("p", "description", description)];
  const node = createElement("section", "", ...header, ...children);
  node.id = id;
  return node;
}
