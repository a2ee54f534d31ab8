// Building the page. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// Unicode keeps these two for a program's own use.
const QUOTED = /\ufdd0(.*?)\ufdd1/s;

/** A user's text within a sentence. It is set apart, or text that runs right to left would reorder the words after it. */
export const quoted = (text) => `“\ufdd0${text}\ufdd1”`;

const isolated = (child) =>
  typeof child === "string" ? child.split(QUOTED).map((part, index) => (index % 2 ? el("bdi", {}, part) : part)) : child;

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...present(present(children).map(isolated)));
  return node;
}

export const el = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const labelled = (parent, label) => parent.querySelector(`[aria-label="${CSS.escape(label)}"]`);

/** Replaces the children, if they differ. The focus, what is unfolded and the scrolling stay as the reader had them. */
export function fill(parent, ...children) {
  const next = build(parent.cloneNode(), {}, children);
  for (const { ariaLabel } of parent.querySelectorAll("details[open] > summary")) {
    labelled(next, ariaLabel)?.parentNode.setAttribute("open", "");
  }
  if (next.isEqualNode(parent)) return;
  const focused = document.activeElement !== parent && parent.contains(document.activeElement) && document.activeElement;
  const near = focused ? [focused, ...(focused.closest("td")?.querySelectorAll("button") ?? [])] : [];
  const scrolled = [...parent.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  parent.replaceChildren(...next.childNodes);
  parent.querySelectorAll(".scroll").forEach((box, index) => box.scrollTo(...(scrolled[index] ?? [0, 0])));
  if (focused) {
    const same = near.map(({ ariaLabel }) => labelled(parent, ariaLabel)).find(Boolean);
    (same ?? parent.closest("section")?.querySelector("h2"))?.focus({ preventScroll: true });
  }
}

export function onSubmit(form, act) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    act(event);
  });
}

/** `choices` are [value, label]. The present choice stays, if it is still there. */
export function offer(select, choices) {
  const chosen = select.value;
  fill(select, choices.map(([value, label]) => el("option", { value }, label)));
  const index = Math.max(0, choices.findIndex(([value]) => value === chosen));
  if (select.selectedIndex !== index) select.selectedIndex = index;
}

export const notice = (text, tone = "") => el("p", { class: `notice ${tone}` }, text);
export const empty = (text) => el("p", { class: "empty" }, text);
export const hint = (...text) => el("p", { class: "hint" }, text);
export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);
export const literal = (text) => el("bdi", { class: "literal" }, text);

/** `label` tells it from the other rows' buttons, for screen readers. */
export const button = (text, label, click, style = false) =>
  el("button", { type: "button", class: style, "aria-label": label, click }, text);

export const folded = (text, label, ...content) => el("details", {}, el("summary", { "aria-label": label }, text), content);

/** `columns` are [heading, class]. A row's first cell names it. On a narrow screen, a wide table's rows are cards. */
export function table(label, columns, rows) {
  const style = (index) => columns[index][1] ?? false;
  const heading = ([text], index) => el("th", { scope: "col", class: style(index) }, el("span", {}, text));
  const cell = (content, index) =>
    index
      ? el("td", { class: style(index), "data-heading": columns[index][0] }, content)
      : el("th", { scope: "row", class: style(index) }, content);
  const head = el("thead", {}, el("tr", {}, columns.map(heading)));
  const body = el("tbody", {}, rows.map((row) => el("tr", {}, row.map(cell))));
  return el("div", { class: "scroll" }, el("table", { class: columns.length > 3 && "cards", "aria-label": label }, head, body));
}
