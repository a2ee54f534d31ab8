// The hosts that share this one's state, and which of them are behind.

import { get } from "./api.js";
import { badge, byId, el, fill, literal, table } from "./dom.js";
import { clock, count, plural } from "./format.js";
import { poll } from "./refresh.js";

const COLUMNS = [["Replica"], ["State"], ["Default"], ["Warm"], ["Changes to apply", "number"], ["Last contact", "number"]];

/** The states that need attention come first. */
const STATES = [
  ["behind", "warn", ({ live, lag }) => live && lag > 0],
  ["unready", "warn", ({ live, ready }) => live && !ready],
  ["out of touch", "bad", ({ live }) => !live],
  ["current", "good", () => true],
];

const stateOf = (replica) => STATES.findIndex(([, , holds]) => holds(replica));

export function startReplicas(model) {
  poll(5, byId("replicas-problem"), () => get("replicas"), ({ replicas }) => {
    replicas.sort((one, other) => stateOf(one) - stateOf(other) || one.id.localeCompare(other.id));
    const counts = STATES.map(([name], index) => [replicas.filter((one) => stateOf(one) === index).length, name]);
    fill(byId("replicas-summary"), counts.filter(([number]) => number).map((pair) => pair.join(" ")).join(", "));
    fill(byId("replicas"), table("Replicas", COLUMNS, replicas.map((replica) => row(replica, model))));
    const [[behind]] = counts;
    const link = el("a", { href: "#replicas-heading" }, `${plural(behind, "replica is", "replicas are")} behind`);
    fill(byId("behind"), behind > 0 && el("p", { class: "notice warn" }, link, ", and may not have the latest changes."));
  });
}

function row(replica, model) {
  const [state, tone] = STATES[stateOf(replica)];
  const versions = Object.hasOwn(replica.versions, model) ? replica.versions[model] : { warm: [] };
  return [
    [literal(replica.id), replica.this && badge("this one")],
    badge(state, tone),
    versions.default ?? "–",
    versions.warm.join(", ") || "–",
    count(replica.lag),
    clock(replica.last_contact),
  ];
}
