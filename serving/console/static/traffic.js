// The traffic of the last minute and the last hour, as the host has kept it.

import { get } from "./api.js";
import { badge, byId, el, empty, fill, folded, hint, svg, table } from "./dom.js";
import { figures } from "./figures.js";
import { count, minute, percent, tenths } from "./format.js";
import { poll } from "./refresh.js";

const FEWEST_SLOTS = 10; // of a chart, so that a young host's minutes do not look like an hour
const TILES = [
  { key: "rate", name: "Calls a second", format: tenths, note: () => "to all models" },
  { key: "p50", name: "Median latency", format: latency, note: tail },
  { key: "errors", name: "Errors", format: percent, note: ({ faults }) => `${count(faults)} with status 5xx`, bad: true },
  { key: "shed", name: "Shed", format: count, note: whyShed, bad: true },
  { key: "fill", name: "Fill rate", format: percent, note: () => "of k, in this model" },
  { key: "fallback", name: "Fallback share", format: percent, note: () => "of its hybrid results" },
];
const MEANINGS = {
  200: "answered",
  400: "bad request",
  401: "wrong token",
  404: "no such model",
  408: "body stalled",
  409: "cannot apply pauses",
  413: "body too large",
  500: "model failed",
  503: "unready or overloaded",
};

function latency(value, { longest }) {
  if (value === Infinity) return `over ${count(longest)} s`;
  return Number.isFinite(value) ? `${tenths(value)} ms` : "–";
}

function tail(all) {
  return `p99 ${latency(all.p99, all)}${all.slower > 0 ? `; ${count(all.slower)} over ${count(all.longest)} s` : ""}`;
}

function whyShed({ reasons }) {
  const named = Object.entries(reasons).map(([reason, requests]) => `${count(requests)} ${reason.replaceAll("_", " ")}`);
  return named.join(", ") || "requests, all models";
}

const tone = (status) => (status >= 500 ? "bad" : status >= 400 ? "warn" : "accent");
const when = (period) => minute(period.start * 1000);

export function startTraffic(model) {
  let history;
  const redraw = () => history && draw(history, model);
  byId("traffic-period").addEventListener("change", redraw);
  poll(3, byId("traffic-problem"), () => get("traffic/history"), (answer) => ((history = answer), redraw()));
}

function draw(history, model) {
  const whole = figures(history[byId("traffic-period").value], model);
  const steps = history.minutes.map((period) => figures(period, model));
  const tile = ({ key, name, format, note, bad }) =>
    el("div", { class: bad && whole[key] > 0 && "alarming" },
      el("dt", {}, name),
      el("dd", { class: "figure" }, format(whole[key], whole)),
      el("dd", { class: "hint" }, note(whole)),
      el("dd", {}, sparkline(steps.map((step) => (step[key] === Infinity ? step.longest * 1000 : step[key])))),
    );
  fill(byId("traffic"), TILES.map(tile));

  const statuses = Object.keys(history.hour.responses);
  const since = `${when(history.hour)} UTC${history.hour.seconds < 3600 ? ", when this host started" : ""}`;
  fill(byId("statuses"), !statuses.length ? empty(`No calls since ${since}.`) : [
    byStatus(history, statuses),
    hint(`The charts show each minute since ${since}. Each has its own scale, and the pale minute is not over.`),
    folded("Each minute in figures", "Each minute in figures", byMinute(history.minutes, steps, statuses)),
  ]);
}

function byStatus({ minute: recent, hour, minutes }, statuses) {
  const row = (status) => [
    [badge(status, tone(status)), " ", MEANINGS[status]],
    bars(minutes, status),
    count(recent.responses[status] ?? 0),
    count(hour.responses[status]),
    `${when(minutes.findLast(({ responses }) => responses[status]))} UTC`,
  ];
  const columns = [["Status"], ["By minute", "plot"], ["Last minute", "number"], ["Last hour", "number"], ["Last seen", "number"]];
  return table("Calls by status", columns, statuses.map(row));
}

function byMinute(minutes, steps, statuses) {
  const row = (period, index) => [
    when(period),
    ...statuses.map((status) => count(period.responses[status] ?? 0)),
    count(steps[index].shed),
    ...[steps[index].p50, steps[index].p99].map((value) => latency(value, steps[index])),
  ];
  const columns = [["UTC"], ...[...statuses, "Shed", "Median", "p99"].map((name) => [name, "number"])];
  return table("Calls by minute", columns, minutes.map(row).reverse());
}

// The figures stand in tables, so screen readers skip the charts.
function chart(values, style, mark) {
  const slots = Math.max(values.length, FEWEST_SLOTS);
  const top = Math.max(0, ...values.filter(Number.isFinite)) || 1;
  const frame = { class: `chart ${style}`, viewBox: `0 0 ${slots} 1`, preserveAspectRatio: "none", "aria-hidden": true };
  return svg("svg", frame, mark(values.map((value, index) => [slots - values.length + index, value / top])));
}

function bars(minutes, status) {
  const calls = minutes.map(({ responses }) => responses[status] ?? 0);
  const bar = ([x, share], index) => {
    const height = Math.max(share, 0.1); // one error must show beside a thousand
    const title = svg("title", {}, `${when(minutes[index])} UTC: ${count(calls[index])}`);
    const style = index === calls.length - 1 && "unfinished"; // or it would look like a fall
    return share > 0 && svg("rect", { class: style, x: x + 0.1, y: 1 - height, width: 0.8, height }, title);
  };
  return chart(calls, tone(status), (points) => points.map(bar));
}

/** From 0 to the greatest value, with gaps where there is no data. */
function sparkline(values) {
  const step = ([x, share], index) =>
    Number.isFinite(share) ? `${Number.isFinite(values[index - 1]) ? "L" : "M"}${x},${0.88 - 0.72 * share}h1` : "";
  return chart(values, "", (points) => svg("path", { d: points.map(step).join("") }));
}
