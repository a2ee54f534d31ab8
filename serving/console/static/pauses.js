// Pausing and resuming, and what is paused or withheld.

import { call, route } from "./api.js";
import { change, confirmed } from "./changes.js";
import { button, byId, el, empty, fill, hint, literal, notice, onSubmit, quoted, table } from "./dom.js";
import { count, plural } from "./format.js";
import { findItems } from "./items.js";

const KINDS = ["advertiser", "campaign", "item"];

const send = (model, action, kind, id) =>
  call("POST", route`catalog/${model}/${action}`, JSON.stringify({ [`${kind}_ids`]: [id] }));

/** An item is paused at once. A campaign or an advertiser is counted first. */
export async function pause(model, kind, id) {
  const what = `${kind} ${quoted(id)}`;
  const effect = "Its items stop in every version until it is resumed, and so do any that it gains later.";
  if (kind !== "item" && !(await confirmed(`Pause ${what}?`, effect, "Pause", reach(model, kind, id)))) return;
  await change(`Pausing ${what}`, () => send(model, "pause", kind, id), ({ matched }) => {
    if (matched === null) return { warn: true, text: `Paused ${what}. The model is restarting, so what that matches is not known.` };
    if (matched > 0) return { text: `Paused ${what}${kind === "item" ? "" : `, which has ${plural(matched, "item")}`}.` };
    const advice = "Check the id. The pause is kept for items that come later.";
    return { warn: true, text: `Nothing was stopped, as no item matches ${what}. ${advice}` };
  });
}

async function reach(model, kind, id) {
  const counted = (status) => findItems(model, { by: kind, text: id, status, limit: 0 });
  const [all, serving] = await Promise.all(["serving,paused,out_of_flight", "serving"].map(counted));
  if (!all.count) return notice(`No item has this ${kind}. Check the id.`, "warn");
  return notice(`It has ${plural(all.count, "item")}, of which ${plural(serving.count, "is", "are")} serving now.`, "accent");
}

export function resume(model, kind, id) {
  const what = `${kind} ${quoted(id)}`;
  return change(`Resuming ${what}`, () => send(model, "resume", kind, id), ({ lifted, still_paused: held }) => {
    const done = lifted ? `Resumed ${what}.` : `Nothing was resumed, as there is no pause of ${what}.`;
    const others = held ? ` ${plural(held, "item stays", "items stay")} stopped by another pause.` : "";
    return { warn: !lifted || held > 0, text: done + others };
  });
}

export const pauseButton = (model, kind, id, text = "Pause") => button(text, `Pause ${kind} ${id}`, () => pause(model, kind, id));
export const resumeButton = (model, kind, id, text = "Resume") => button(text, `Resume ${kind} ${id}`, () => resume(model, kind, id));

/** Returns a function that shows the answer of GET /catalog/{name}. */
export function startPauses(model) {
  onSubmit(byId("pause"), ({ submitter }) =>
    ({ pause, resume })[submitter.value](model, byId("pause-kind").value, byId("pause-id").value));
  return (overview) => fill(byId("paused"), paused(model, overview), Object.entries(overview.versions).map(withheld));
}

function paused(model, { paused: ids, paused_counts: counts }) {
  const kinds = KINDS.filter((kind) => counts[`${kind}_ids`]);
  if (!kinds.length) return empty("Nothing is paused.");
  const rows = kinds.flatMap((kind) => ids[`${kind}_ids`].map((id) => [literal(id), kind, resumeButton(model, kind, id)]));
  const cut = kinds.some((kind) => counts[`${kind}_ids`] > ids[`${kind}_ids`].length);
  return [
    table("Paused", [["Paused"], ["Kind"], ["Action", "action"]], rows),
    hint(
      `In all: ${kinds.map((kind) => plural(counts[`${kind}_ids`], kind)).join(", ")}.`,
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
