// What a control covers, and what would have to be scrolled sideways to be seen.
() => {
  const clipped = (box, parent) => {
    let { left, right, top, bottom } = box;
    for (let one = parent; one !== document.body; one = one.parentElement) {
      if (getComputedStyle(one).overflow === "visible") continue;
      const edge = one.getBoundingClientRect();
      [left, right] = [Math.max(left, edge.left), Math.min(right, edge.right)];
      [top, bottom] = [Math.max(top, edge.top), Math.min(bottom, edge.bottom)];
    }
    return { left, right, top, bottom };
  };
  const meet = (a, b) =>
    Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1 && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;

  const shown = (selector) => [...document.querySelectorAll(selector)].filter((one) => one.checkVisibility());
  const controls = shown("a, button, input, select, summary, textarea")
    .map((one) => [one, clipped(one.getBoundingClientRect(), one.parentElement)]);
  const texts = [];
  for (const parent of shown("body *")) {
    for (const node of [...parent.childNodes].filter((one) => one.nodeType === Node.TEXT_NODE && one.data.trim())) {
      const range = new Range();
      range.selectNode(node);
      texts.push(...[...range.getClientRects()].map((box) => [node, clipped(box, parent)]));
    }
  }
  const covered = controls.flatMap(([control, box]) =>
    [...controls, ...texts]
      .filter(([other, its]) => !control.contains(other) && meet(box, its))
      .map(([other]) => `${control.outerHTML} covers ${other.textContent}`));
  const wide = shown("html, .panel, .scroll").filter((one) => one.scrollWidth > one.clientWidth + 1);
  return [...covered, ...wide.map((one) => `too wide: ${one.outerHTML.slice(0, 120)}`)];
}
