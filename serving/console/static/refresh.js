// Keeping the panels current.

import { fill, notice } from "./dom.js";

const changes = new EventTarget();
let lastStatus = null;

export const onChange = (listener) => changes.addEventListener("change", listener);

/** Makes a change on the host, says in `status` how it went, and has every panel read again. */
export async function change(status, doing, done, act) {
  if (lastStatus) fill(lastStatus); // this change may undo the one that it tells of
  lastStatus = null;
  fill(status, notice(doing));
  try {
    const behind = (await act())?.behind ?? [];
    const warning = `${done} These replicas have not applied it yet: ${behind.join(", ")}.`;
    fill(status, behind.length ? notice(warning, "warn") : notice(done, "good"));
  } catch (error) {
    fill(status, notice(error.message, "bad"));
  }
  lastStatus = status;
  changes.dispatchEvent(new Event("change"));
}

/** A function that reads and then shows, unless it was called again meanwhile: answers may come out of order. */
export function latest(read, show, fail) {
  let newest = 0;
  return async () => {
    const turn = ++newest;
    try {
      const answer = await read();
      if (turn === newest) show(answer);
    } catch (error) {
      if (turn === newest) fail(error);
    }
  };
}

/** Reads now, after each change, and every `seconds` while the tab is in view. Returns a function that reads at once. */
export function poll(seconds, problem, read, show) {
  let timer;
  const finish = (message) => {
    fill(problem, message && notice(message, "bad"));
    timer = setTimeout(() => document.hidden || refresh(), seconds * 1000);
  };
  const update = latest(read, (answer) => (show(answer), finish()), (error) => finish(error.message));
  const refresh = () => (clearTimeout(timer), update());
  onChange(refresh);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  refresh();
  return refresh;
}
