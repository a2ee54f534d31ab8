// Why the request that was last run does or does not return an item.

import { call, route } from "./api.js";
import { badge, byId, el, empty, fill, hint, literal, offer, onSubmit } from "./dom.js";
import { pauseButton, resumeButton } from "./pauses.js";
import { oneLine } from "./preview.js";
import { latest, problem } from "./refresh.js";
import { bodyOf } from "./request.js";

const TONES = { returned: "good", ranked_out: "accent", not_retrieved: "accent" };

/** Returns `explain(id, mode)`, and `follow(run)`, which takes each run whose results are shown, or null. */
export function startExplain(model) {
  const [place, modes] = [byId("explanation"), byId("explain-mode")];
  let [run, id] = [null, null];

  async function read() {
    if (!run) return null;
    const asked = { ...run, id, mode: modes.value };
    place.ariaBusy = true;
    const body = bodyOf(asked.text)(asked.mode, { version: asked.version, item_id: asked.id });
    return { answer: await call("POST", route`explain/${model}`, body), asked };
  }

  function settle(content) {
    place.ariaBusy = false;
    fill(place, content);
  }

  const show = (found) =>
    settle(found ? view(model, found.asked, found.answer) : empty("Run a request above, and this is explained for it."));
  const refresh = latest(read, show, (error) => settle(problem(error)));
  onSubmit(byId("explain"), () => ((id = byId("explain-id").value), refresh()));

  return {
    explain(chosen, mode = modes.value) {
      id = byId("explain-id").value = chosen;
      modes.value = mode;
      place.focus();
      refresh();
    },
    follow(shown) {
      run = shown;
      if (run) offer(modes, run.modes.map((mode) => [mode, mode]));
      if (id !== null) refresh();
    },
  };
}

function view(model, { id, mode, version, text }, { reason, detail, pauses = {} }) {
  const holders = Object.entries(pauses).flatMap(([field, ids]) => ids.map((one) => [field.replace("_ids", ""), one]));
  return [
    el("div", {},
      el("p", {}, badge(reason.replaceAll("_", " "), TONES[reason] ?? "warn"), " ", literal(id), ` in ${mode}`),
      el("p", { class: "detail" }, detail),
      el("div", { class: "title" }, hint(`On version ${version}, for `, oneLine(text))),
    ),
    el("div", { class: "controls" },
      holders.map(([kind, one]) => resumeButton(model, kind, one, `Resume ${kind}`)),
      !["paused", "not_in_catalog"].includes(reason) && pauseButton(model, "item", id, "Pause item"),
    ),
  ];
}
