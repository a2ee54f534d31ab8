// One metric of an experiment: its verdict, and its intervals as numbers and bars.

import { badge, el, hint, svg, table } from "./dom.js";
import { fitted, plural } from "./format.js";

const COLUMNS = [
  ["Arm"],
  ["Mean", "number"],
  ["95% interval", "number"],
  ["Drawn", "plot"],
  ["Against control", "number"],
  ["95% interval", "number"],
  ["Drawn against 0", "plot"],
];

export function metricView({ name, verdict, winner, reason, unexposed_users: unexposed, arms }) {
  const means = arms.flatMap((arm) => arm.interval ?? arm.mean ?? []);
  const gaps = arms.flatMap((arm) => arm.difference_interval ?? []);
  const [plain, signed] = [fitted(means, 3), fitted(gaps, 3, { signDisplay: "exceptZero" })];
  const [meanScale, gapScale] = [scale(means), scale([0, ...gaps])];
  const range = (interval, format) => interval?.map(format).join(" to ") ?? "–";
  const row = ({ name: arm, mean, interval, difference, difference_interval: gap }) => [
    el("bdi", {}, arm),
    plain(mean),
    range(interval, plain),
    interval && plot(bar(meanScale, mean, interval, "")),
    signed(difference),
    range(gap, signed),
    gap && plot(zero(gapScale), bar(gapScale, difference, gap, gap[0] > 0 ? "good" : gap[1] < 0 ? "bad" : "")),
  ];
  return el("div", { class: "metric" },
    el("div", { class: "summary" },
      el("h3", {}, name),
      verdict === "winner" ? badge(`Winner: ${winner}`, "good") : badge("Inconclusive"),
      hint(reason),
    ),
    table(name, COLUMNS, arms.map(row)),
    unexposed > 0 && hint(`Left out: ${plural(unexposed, "user")} with an outcome and no exposure.`),
  );
}

/** From a value to its place, in percent of a plot's width. */
function scale(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return (value) => `${high > low ? 5 + (90 * (value - low)) / (high - low) : 50}%`;
}

// The numbers stand beside each plot, so screen readers skip it.
const plot = (...marks) => svg("svg", { "aria-hidden": true }, marks);

const zero = (at) => svg("line", { class: "zero", x1: at(0), x2: at(0), y1: 0, y2: "100%" });

const bar = (at, estimate, [low, high], tone) =>
  svg("g", { class: tone },
    svg("line", { class: "interval", x1: at(low), x2: at(high), y1: "50%", y2: "50%" }),
    svg("circle", { cx: at(estimate), cy: "50%", r: 4 }),
  );
