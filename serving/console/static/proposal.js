// The form that starts an experiment.

import { call, route } from "./api.js";
import { change, confirmed } from "./changes.js";
import { button, byId, el, fill, notice, offer, onSubmit, quoted } from "./dom.js";
import { sum } from "./figures.js";
import { percent } from "./format.js";

const MOST_ARMS = 16;
const DEFAULT = ["", "default"];

const field = (label, control) => el("label", { class: "wide" }, label, control);
const text = (name, value = "") =>
  el("input", { name, value, required: "", maxlength: 128, autocomplete: "off", spellcheck: "false" });
const number = (name, value, max) => el("input", { name, value, required: "", type: "number", min: 0, max, step: "any" });

const FIELDS = {
  arm: (name, weight = 50) => [
    field("Name", text("name", name)),
    field("Weight", number("weight", weight, 1e15)),
    field("Mode", el("select", { name: "mode" })),
    field("Version", el("select", { name: "version" })),
  ],
  ratio: () => [field("Name", text("name")), field("Numerator", text("numerator")), field("Denominator", text("denominator"))],
  cap: () => [field("Metric", text("name")), field("Quantile", number("quantile", 0.99, 1))],
};

const rows = (kind) => [...byId(`${kind}s`).children];
const read = (kind) =>
  rows(kind).map((row) => Object.fromEntries([...row.querySelectorAll("[name]")].map((one) => [one.name, one.value.trim()])));

/** Returns a function that takes the loaded versions. */
export function startProposal(model) {
  let loaded = [];

  function arrange() {
    const [modes, versions] = [new Set(loaded.flatMap((one) => one.modes)), loaded.map((one) => one.modelVersion)];
    for (const [name, choices] of [["mode", [...modes]], ["version", versions]]) {
      for (const select of byId("arms").querySelectorAll(`[name=${name}]`)) {
        offer(select, [DEFAULT, ...choices.map((one) => [one, one])]);
      }
    }
    for (const kind of Object.keys(FIELDS)) {
      rows(kind).forEach((row, index) => {
        row.ariaLabel = `${kind} ${index + 1}`;
        row.querySelector("button").hidden = kind === "arm" && rows(kind).length <= 2;
      });
    }
    byId("add-arm").hidden = rows("arm").length >= MOST_ARMS;
  }

  function add(kind, ...values) {
    const remove = button("Remove", `Remove this ${kind}`, () => (row.remove(), arrange(), byId(`add-${kind}`).focus()));
    const row = el("div", { class: "controls", role: "group" }, FIELDS[kind](...values), remove);
    byId(`${kind}s`).append(row);
    arrange();
    return row;
  }

  for (const kind of Object.keys(FIELDS)) {
    byId(`add-${kind}`).addEventListener("click", () => add(kind).querySelector("input").focus());
  }
  for (const name of ["control", "treatment"]) add("arm", name);
  onSubmit(byId("proposal"), () => start(model));
  return (versions) => ((loaded = versions), arrange());
}

/** JSON would keep only the last of two rows that have one name. */
function byName(kind, value) {
  const names = read(kind).map(({ name }) => name);
  const twice = names.find((name, index) => names.indexOf(name) < index);
  if (twice !== undefined) throw new Error(`Two ${kind}s are named ${quoted(twice)}. Remove one.`);
  return Object.fromEntries(read(kind).map((row) => [row.name, value(row)]));
}

function proposed() {
  return {
    arms: read("arm").map(({ name, weight, mode, version }) =>
      ({ name, weight: Number(weight), mode: mode || null, version: version || null })),
    ratios: byName("ratio", ({ numerator, denominator }) => [numerator, denominator]),
    caps: byName("cap", ({ quantile }) => Number(quantile)),
    primary: byId("primary").value.trim() || null,
  };
}

async function start(model) {
  const name = byId("experiment-name").value.trim();
  let proposal;
  try {
    if (!/^[A-Za-z0-9_][\w.+-]*$/.test(name)) { // it goes in a path, whose slashes a proxy may decode
      throw new Error(`${quoted(name)} cannot name an experiment. Use ASCII letters, digits and _ . + -`);
    }
    proposal = proposed();
  } catch (error) {
    return fill(byId("proposal-problem"), notice(error.message, "bad"));
  }
  fill(byId("proposal-problem"));
  const total = sum(proposal.arms.map(({ weight }) => weight));
  const shares = proposal.arms.map((arm) => `${percent(arm.weight / total)} to ${quoted(arm.name)}`).join(", ");
  const effect = `Requests that have a user_id are split at once: ${shares}.`;
  if (!(await confirmed(`Start experiment “${name}”?`, effect, "Start"))) return;
  const send = () => call("PUT", route`experiments/${model}/${name}`, JSON.stringify(proposal));
  if (await change(`Starting “${name}”`, send, () => ({ text: `Started “${name}”.` }))) {
    byId("new-experiment").open = false;
    byId("experiments-heading").focus();
  }
}
