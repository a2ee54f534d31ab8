// Why the request does or does not return an item.

import { call, route } from "./api.js";
import { badge, button, byId, el, fill, literal, notice } from "./dom.js";
import { setPaused } from "./pauses.js";
import { latest, onChange } from "./refresh.js";
import { readRequest } from "./request.js";

const TONES = { returned: "good", ranked_out: "accent", not_retrieved: "accent" };

/** Returns a function that explains an id in a mode. */
export function startExplain(model) {
  const [place, status] = [byId("explanation"), byId("explain-status")];
  let asked = null;

  async function read() {
    const { id, mode } = asked;
    const body = readRequest().body(mode, { item_id: id });
    place.ariaBusy = true;
    return { ...(await call("POST", route`explain/${model}`, body)), id, mode };
  }

  function settle(...content) {
    place.ariaBusy = false;
    fill(place, content);
  }

  function show({ id, mode, reason, detail }) {
    const pause = button("Pause item", `Pause item ${id}`, () => setPaused(model, "pause", "item_ids", id, status));
    settle(
      el("div", {},
        el("p", {}, badge(reason.replaceAll("_", " "), TONES[reason] ?? "warn"), " ", literal(id), ` in ${mode}`),
        el("p", { class: "detail" }, detail),
      ),
      !["paused", "not_in_catalog"].includes(reason) && pause,
    );
  }

  const run = latest(read, show, (error) => settle(notice(error.message, "bad")));
  const again = () => asked && run();
  const submit = () => {
    asked = { id: byId("explain-id").value, mode: byId("explain-mode").value };
    run();
  };
  byId("explain").addEventListener("submit", (event) => (event.preventDefault(), submit()));
  byId("preview").addEventListener("submit", again);
  byId("version").addEventListener("change", again);
  onChange(again);

  return (id, mode) => {
    byId("explain-id").value = id;
    byId("explain-mode").value = mode;
    asked = { id, mode };
    place.focus();
    run();
  };
}
