// The management port's token.

import { byId, fill, notice } from "./dom.js";
import { keep, recall } from "./kept.js";

let token = recall("token");
let asking = null;

/** A header holds bytes, and the host reads them as UTF-8. */
export const credentials = () =>
  token === null ? {} : { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` };

/** Calls that are refused meanwhile all wait for one answer. */
export function askForToken() {
  asking ??= new Promise((resolve) => {
    const form = byId("unlock");
    fill(byId("unlock-problem"), token !== null && notice("The host refused that token. Check it and try again.", "bad"));
    hold(null);
    form.hidden = false;
    byId("token").focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      hold(byId("token").value.trim());
      form.reset();
      form.hidden = true;
      asking = null;
      resolve();
    };
  });
  return asking;
}

function hold(value) {
  token = value;
  keep("token", value);
  byId("forget").hidden = value === null;
}

hold(token);
byId("forget").addEventListener("click", () => {
  hold(null);
  location.reload();
});
