// Changing the host: asking first, acting once, and saying how it went.

import { button, byId, el, fill } from "./dom.js";
import { plural } from "./format.js";
import { announceChange } from "./refresh.js";

const [DOUBLE_TAP_MS, DOUBLE_SEND_MS] = [500, 2000];

const underWay = new Map(); // when each change was sent
let [questions, lastTap] = [0, -Infinity];

// The first half of a double click may put another row's button, or a dialog's, under the second.
document.addEventListener("click", (event) => {
  if (!event.target.closest("button:not(.repeatable)")) return;
  const tappedTwice = event.pointerType === "touch" && event.timeStamp - lastTap < DOUBLE_TAP_MS;
  if (event.pointerType === "touch") lastTap = event.timeStamp;
  if (event.detail > 1 || tappedTwice) {
    event.preventDefault();
    event.stopPropagation();
  }
}, true);

document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && !event.target.closest("textarea")) event.preventDefault();
}, true);

/** Asks whether to go on. `details` is a promise of more to know, which an operator in a hurry need not wait for. */
export function confirmed(question, effect, verb, details) {
  const [dialog, turn] = [byId("confirm"), ++questions];
  fill(byId("confirm-question"), question);
  fill(byId("confirm-effect"), effect);
  fill(byId("confirm-yes"), verb);
  fill(byId("confirm-details"), details && el("p", { class: "notice" }, "Checking what this affects…"));
  details
    ?.catch((error) => el("p", { class: "notice warn" }, `What this affects could not be checked. ${error.message}`))
    .then((content) => turn === questions && fill(byId("confirm-details"), content));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

/**
 * Makes a change on the host, and has every panel read again. It resolves to whether the change was made.
 * `tell(reply)` gives the `text` that says what happened, and `warn` if that may not be what was meant.
 */
export async function change(doing, send, tell) {
  if (performance.now() - underWay.get(doing) < DOUBLE_SEND_MS) return false; // one that hangs may be sent again
  underWay.set(doing, performance.now());
  for (const earlier of byId("changes").querySelectorAll(".done")) earlier.remove(); // this one may undo them
  const line = el("div", { class: "notice" }, el("p", {}, `${doing}…`));
  byId("changes").append(line);
  let text, tone;
  try {
    const reply = await send();
    const told = tell(reply);
    [text, tone] = [told.text + lagging(reply.behind), told.warn || reply.behind.length ? "warn" : "good"];
  } catch (error) {
    const outcome = error.lost ? "got no answer, so it may or may not have happened." : `failed. ${error.message}`;
    [text, tone] = [`${doing} ${outcome}`, "bad"];
  }
  underWay.delete(doing);
  line.className = `notice done ${tone}`;
  fill(line, el("p", {}, text), button("Dismiss", "Dismiss", () => line.remove()));
  announceChange();
  return tone !== "bad";
}

function lagging(behind) {
  if (!behind.length) return "";
  return ` ${plural(behind.length, "replica is", "replicas are")} behind, and may not have this yet: ${behind.join(", ")}.`;
}
