// An experiment's arms and sample ratio, and stopping it.

import { call, get, route } from "./api.js";
import { badge, button, byId, confirmed, el, empty, fill, hint, notice, offer, table } from "./dom.js";
import { count, moment, percent, plural, tenths } from "./format.js";
import { metricView } from "./intervals.js";
import { change, poll } from "./refresh.js";

const TONES = { running: "good", suspended: "warn" };
const FIGURES = ["Share", "Users", "Expected", "Requests", "Errors", "Fallback", "p50 ms", "p99 ms"];
const COLUMNS = [["Arm"], ["Mode"], ["Version"], ...FIGURES.map((name) => [name, "number"])];

export function startExperiments(model) {
  const choice = byId("experiment");

  async function read() {
    const { experiments } = await get(route`experiments/${model}`);
    offer(choice, experiments.map(({ experiment }) => [experiment, experiment]));
    choice.hidden = !experiments.length;
    return experiments.length ? get(route`experiments/${model}/${choice.value}`) : null;
  }

  const none = `This model has no experiments. Start one with PUT ${route`/experiments/${model}`}/NAME on this port.`;
  const show = (report) => fill(byId("report"), report ? reportView(report) : empty(none));
  const refresh = poll(10, byId("experiments-problem"), read, show);
  choice.addEventListener("change", () => {
    fill(byId("experiments-status"));
    fill(byId("report"), empty("Loading…"));
    refresh();
  });
}

function reportView({ model, experiment, status, problem, started, stopped, arms, analysis }) {
  const { metrics, sample_ratio: ratio, dropped_exposures: dropped } = analysis;
  const moved = analysis.arms.reduce((total, arm) => total + arm.moved_users, 0);
  return [
    el("div", { class: "summary" },
      badge(status, TONES[status]),
      hint(stopped ? `${moment(started)} to ${moment(stopped)}` : `Since ${moment(started)}`),
      !ratio.flagged && hint(ratio.p_value === null ? "Too few users to check the sample ratio" : `Sample ratio fits (${pValue(ratio)})`),
      !stopped && button("Stop", `Stop experiment ${experiment}`, () => stop(model, experiment)),
    ),
    problem && notice(`Nobody is enrolled. ${problem}`, "warn"),
    ratio.flagged && notice(`Sample ratio mismatch (${pValue(ratio)}): some exposures are missing or extra.`, "bad"),
    dropped > 0 && notice(`${plural(dropped, "exposure")} could not be logged.`, "warn"),
    armsTable(arms, analysis),
    moved > 0 && hint(`The metrics leave out ${plural(moved, "user")} whom a change of weights moved.`),
    metrics.length ? metrics.map(metricView) : empty("No outcomes have been posted yet."),
  ];
}

const pValue = ({ p_value: p }) => (p < 0.001 ? "p < 0.001" : `p = ${p.toFixed(3)}`);

function armsTable(arms, analysis) {
  const weights = arms.reduce((total, arm) => total + arm.weight, 0);
  const row = ({ name, mode, version, weight }, index) => {
    const seen = analysis.arms[index];
    return [
      [el("bdi", {}, name), index === 0 && badge("control")],
      mode ?? "default",
      version ?? "default",
      percent(weight / weights),
      ...[seen.users, analysis.sample_ratio.expected_users[index], seen.requests].map(count),
      ...[seen.error_share, seen.fallback_share].map(percent),
      ...[seen.latency_p50_ms, seen.latency_p99_ms].map(tenths),
    ];
  };
  return table("Arms", COLUMNS, arms.map(row));
}

async function stop(model, experiment) {
  const effect = "Every user goes back to the default. The results stay, but it cannot be started again.";
  if (!(await confirmed(`Stop experiment “${experiment}”?`, effect, "Stop"))) return;
  const send = () => call("POST", route`experiments/${model}/${experiment}/stop`);
  await change(byId("experiments-status"), "Stopping…", `Stopped “${experiment}”.`, send);
}
