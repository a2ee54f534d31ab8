// Building the page. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

export const el = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces the children, if they differ. The focus and the tables' scrolling stay where the reader had them. */
export function fill(parent, ...children) {
  const next = build(parent.cloneNode(), {}, children);
  if (next.isEqualNode(parent)) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.getAttribute("aria-label");
  const scrolled = [...parent.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  parent.replaceChildren(...next.childNodes);
  parent.querySelectorAll(".scroll").forEach((box, index) => box.scrollTo(...(scrolled[index] ?? [0, 0])));
  if (focused) {
    const same = parent.querySelector(`[aria-label="${CSS.escape(focused)}"]`);
    (same ?? parent.closest("section")?.querySelector("h2"))?.focus({ preventScroll: true });
  }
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
export const button = (text, label, click) => el("button", { type: "button", "aria-label": label, click }, text);

/** `columns` are [heading, class]. A row's first cell names it. */
export function table(label, columns, rows) {
  const style = (index) => columns[index][1] ?? false;
  const heading = ([text], index) => el("th", { scope: "col", class: style(index) }, el("span", {}, text));
  const cell = (content, index) =>
    index ? el("td", { class: style(index) }, content) : el("th", { scope: "row", class: style(index) }, content);
  const head = el("thead", {}, el("tr", {}, columns.map(heading)));
  const body = el("tbody", {}, rows.map((row) => el("tr", {}, row.map(cell))));
  return el("div", { class: "scroll" }, el("table", { "aria-label": label }, head, body));
}

export function confirmed(question, effect, verb) {
  const dialog = byId("confirm");
  fill(byId("confirm-question"), question);
  fill(byId("confirm-effect"), effect);
  fill(byId("confirm-yes"), verb);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
