// The last minute's traffic.

import { get } from "./api.js";
import { byId, el, fill, svg } from "./dom.js";
import { count, percent, plural, tenths } from "./format.js";
import { between, follows, reading } from "./rates.js";
import { poll } from "./refresh.js";

const WINDOW_SECONDS = 60;
const TILES = [
  { key: "rate", name: "Calls a second", format: tenths, note: () => "to all models" },
  { key: "p50", name: "Median latency", format: milliseconds, note: ({ p99 }) => `p99 ${milliseconds(p99)}` },
  { key: "errors", name: "Errors", format: percent, note: ({ faults }) => `${count(faults)} with status 5xx`, bad: true },
  { key: "shed", name: "Shed", format: count, note: () => "requests, all models", bad: true },
  { key: "fill", name: "Fill rate", format: percent, note: () => "of k, in this model" },
  { key: "fallback", name: "Fallback share", format: percent, note: () => "of its hybrid results" },
];

function milliseconds(value) {
  return tenths(value) + (Number.isFinite(value) ? " ms" : "");
}

export function startTraffic(model) {
  let readings = [];
  draw({}, []);
  poll(1, byId("traffic-problem"), () => get("traffic"), (totals) => {
    const now = reading(totals, model);
    readings = readings.filter((one) => follows(one, now) && now.counters.time - one.counters.time <= WINDOW_SECONDS);
    readings.push(now);
    const steps = readings.slice(1).map((one, index) => between(readings[index], one));
    draw(steps.length ? between(readings[0], now) : {}, steps);
  });
}

function draw(whole, steps) {
  const span = `the last ${plural(Math.round(whole.seconds), "second")}`;
  fill(byId("traffic-span"), !steps.length ? "Measuring…" : whole.rate ? `Over ${span}` : `No calls in ${span}`);
  const tile = ({ key, name, format, note, bad }) =>
    el("div", { class: bad && whole[key] > 0 && "alarming" },
      el("dt", {}, name),
      el("dd", { class: "figure" }, format(whole[key])),
      el("dd", { class: "hint" }, note(whole), sparkline(steps.map((step) => step[key]))),
    );
  fill(byId("traffic"), TILES.map(tile));
}

/** From 0 to the greatest value, with gaps where there is no data. */
function sparkline(values) {
  const top = Math.max(0, ...values.filter(Number.isFinite)) || 1;
  const point = (value, index) => `${(100 * index) / Math.max(values.length - 1, 1)},${21 - (17 * value) / top}`;
  const stroke = (value, index) =>
    Number.isFinite(value) ? `${Number.isFinite(values[index - 1]) ? "L" : "M"}${point(value, index)}h0` : "";
  const frame = { class: "sparkline", viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": true };
  return svg("svg", frame, svg("path", { d: values.map(stroke).join("") }));
}
