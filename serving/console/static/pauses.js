// Pausing and resuming, and what is paused or withheld.

import { call, route } from "./api.js";
import { button, byId, el, empty, fill, hint, literal, table } from "./dom.js";
import { count, plural } from "./format.js";
import { change } from "./refresh.js";

const KINDS = { advertiser_ids: "advertiser", campaign_ids: "campaign", item_ids: "item" };

/** `action` is "pause" or "resume". */
export function setPaused(model, action, kind, id, status = byId("pauses-status")) {
  const [doing, done] = action === "pause" ? ["Pausing", "Paused"] : ["Resuming", "Lifted any pause on"];
  const what = `${KINDS[kind]} “${id}”`;
  const send = () => call("POST", route`catalog/${model}/${action}`, JSON.stringify({ [kind]: [id] }));
  return change(status, `${doing} ${what}…`, `${done} ${what}.`, send);
}

/** Returns a function that shows the answer of GET /catalog/{name}. */
export function startPauses(model) {
  byId("pause").addEventListener("submit", (event) => {
    event.preventDefault();
    setPaused(model, event.submitter.value, byId("pause-kind").value, byId("pause-id").value);
  });
  return (catalog) => fill(byId("paused"), paused(model, catalog), Object.entries(catalog.versions).map(withheld));
}

function paused(model, { paused: ids, paused_counts: counts }) {
  const kinds = Object.keys(KINDS).filter((kind) => counts[kind]);
  if (!kinds.length) return empty("Nothing is paused.");
  const row = (kind, id) => [
    literal(id),
    KINDS[kind],
    button("Resume", `Resume ${KINDS[kind]} ${id}`, () => setPaused(model, "resume", kind, id)),
  ];
  const rows = kinds.flatMap((kind) => ids[kind].map((id) => row(kind, id)));
  const cut = kinds.some((kind) => counts[kind] > ids[kind].length);
  return [
    table("Paused", [["Paused"], ["Kind"], ["Action", "action"]], rows),
    hint(
      `In all: ${kinds.map((kind) => plural(counts[kind], KINDS[kind])).join(", ")}.`,
      cut && ` The list shows ${count(rows.length)}. Resume any other by its id.`,
    ),
  ];
}

function withheld([version, { withheld: reasons, withheld_count: total }]) {
  const rows = Object.entries(reasons).map(([id, reason]) => [literal(id), reason]);
  return total > 0 && [
    el("h3", {}, `Version ${version} withholds ${plural(total, "item")}`),
    table(`Withheld by version ${version}`, [["Item"], ["Reason", "prose"]], rows),
    total > rows.length && hint(`The list shows ${count(rows.length)}.`),
  ];
}
