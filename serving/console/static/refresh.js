// Keeping the panels current.

import { fill, notice } from "./dom.js";

const RETRY_SECONDS = 2;
const changes = new EventTarget();

export const onChange = (listener) => changes.addEventListener("change", listener);
export const announceChange = () => changes.dispatchEvent(new Event("change"));

export const problem = (error) => notice(error.message, error.lost ? "" : "bad");

/**
 * A function that reads and then shows, unless it was called again meanwhile: answers may come out of order.
 * It reads again after a failure that may pass, and otherwise after `rest()` seconds, if there is a `rest`.
 */
export function latest(read, show, fail, rest) {
  let [newest, timer] = [0, null];
  async function refresh() {
    clearTimeout(timer);
    const turn = ++newest;
    let passing = false;
    try {
      const answer = await read();
      if (turn === newest) show(answer);
    } catch (error) {
      passing = error.passing;
      if (turn === newest) fail(error);
    }
    if (turn !== newest || !(passing || rest)) return;
    const whenSeen = () => {
      if (turn !== newest) return;
      if (document.hidden) document.addEventListener("visibilitychange", whenSeen, { once: true });
      else refresh();
    };
    timer = setTimeout(whenSeen, (passing ? RETRY_SECONDS : rest()) * 1000);
  }
  return refresh;
}

/** Reads now, after each change, and every `seconds` while the tab is in view. `place` shows why it cannot. */
export function poll(seconds, place, read, show) {
  const fail = (error) => fill(place, !error.lost && problem(error)); // one notice says that for the whole page
  const refresh = latest(read, (answer) => (fill(place), show(answer)), fail, () => seconds);
  onChange(refresh);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  refresh();
}
