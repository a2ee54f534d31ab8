// One metric of an experiment: its verdict, and its intervals as numbers and bars.

import { badge, el, hint, svg, table } from "./dom.js";
import { fitted, percent, plural } from "./format.js";

const COLUMNS = [
  ["Arm"],
  ["Mean", "number"],
  ["95% interval", "number"],
  ["Drawn", "plot"],
  ["Against control", "number"],
  ["95% interval", "number"],
  ["Drawn against 0", "plot"],
  ["Could detect", "number"],
];

/** Only the verdict that decides is green. */
export const verdictBadge = ({ verdict, winner }, decides = true) =>
  verdict === "winner" ? badge(`Winner: ${winner}`, decides ? "good" : "") : badge("Inconclusive");

export function metricView(metric, primary, alone) {
  const { name, reason, secondary, ratio, cap, arms } = metric;
  const means = arms.flatMap((arm) => arm.interval ?? arm.mean ?? []);
  const gaps = arms.flatMap((arm) => arm.difference_interval ?? []);
  const [plain, signed] = [fitted(means, 3), fitted(gaps, 3, { signDisplay: "exceptZero" })];
  const [meanScale, gapScale] = [scale(means), scale([0, ...gaps])];
  const least = fitted(arms.map((arm) => arm.detectable_difference), 3);
  const range = (interval, format) => interval?.map(format).join(" to ") ?? "–";
  const row = ({ name: arm, mean, interval, difference, difference_interval: gap, ...power }) => [
    el("bdi", {}, arm),
    plain(mean),
    range(interval, plain),
    interval && plot(bar(meanScale, mean, interval, "")),
    signed(difference),
    range(gap, signed),
    gap && plot(zero(gapScale), bar(gapScale, difference, gap, gap[0] > 0 ? "good" : gap[1] < 0 ? "bad" : "")),
    least(power.detectable_difference) + (Number.isFinite(power.detectable_lift) ? ` (${percent(power.detectable_lift)})` : ""),
  ];
  const notes = [
    ratio && ["The ratio of ", el("bdi", {}, ratio[0]), " to ", el("bdi", {}, ratio[1]), ". "],
    ...arms
      .filter(({ control_mean: base }) => Number.isFinite(base) && Math.abs(base - arms[0].mean) > Math.abs(base) / 100)
      .map((arm) => ["In the time that it shared with ", el("bdi", {}, arm.name), `, the control's mean was ${plain(arm.control_mean)}. `]),
    Number.isFinite(cap) && `Capped at ${fitted([cap], 3)(cap)}, for ${plural(metric.capped_users, "user")}. `,
    metric.unexposed_users > 0 && `Left out: ${plural(metric.unexposed_users, "user")} with an outcome and no exposure. `,
    metric.early_outcomes > 0 && `Left out: ${plural(metric.early_outcomes, "outcome")} from before the user's first exposure.`,
  ];
  return el("div", { class: "metric" },
    el("div", { class: "summary" },
      el("h3", {}, el("bdi", {}, name)),
      name === primary && badge("primary", "accent"),
      secondary && badge("secondary"),
      verdictBadge(metric, name === primary || alone),
      hint(reason),
    ),
    table(name, COLUMNS, arms.map(row)),
    notes.some(Boolean) && hint(notes),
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
