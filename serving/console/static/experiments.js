// The model's experiments: choosing one, its arms and sample ratio, and stopping it.

import { call, get, route } from "./api.js";
import { change, confirmed } from "./changes.js";
import { badge, button, byId, el, empty, fill, hint, notice, offer, table } from "./dom.js";
import { count, moment, percent, plural, tenths } from "./format.js";
import { metricView, verdictBadge } from "./intervals.js";
import { latest, poll, problem as failed } from "./refresh.js";

const TONES = { running: "good", suspended: "warn" };
const FIGURES = ["Share", "Users", "Expected", "Requests", "Errors", "Fallback", "p50 ms", "p99 ms"];
const COLUMNS = [["Arm"], ["Mode"], ["Version"], ...FIGURES.map((name) => [name, "number"])];

export const listExperiments = async (model) => (await get(route`experiments/${model}`)).experiments;

export function startExperiments(model) {
  const choice = byId("experiment");
  let [listed, running, reading, took] = [[], null, null, 0];

  async function read() {
    const began = performance.now();
    const report = listed.length ? await get(route`experiments/${model}/${choice.value}`) : null;
    took = (performance.now() - began) / 1000;
    return report;
  }

  function show(report) {
    fill(byId("report-problem"));
    fill(byId("report"), report ? reportView(report) : empty("This model has no experiments."));
  }

  // An analysis reads every user, so a slow one is asked for less often.
  const rest = () => Math.min(Math.max(10, 10 * took), 300);
  const refresh = latest(read, show, (error) => fill(byId("report-problem"), !error.lost && failed(error)), rest);

  function choose(name = choice.value) {
    choice.value = name;
    const other = running && running.experiment !== name && running;
    fill(byId("running"), other && el("div", { class: "summary notice accent" },
      `“${other.experiment}” is ${other.status} now.`,
      button("Show it", `Show it: ${other.experiment}`, () => choose(other.experiment)),
    ));
    const chosen = listed.find(({ experiment }) => experiment === name) ?? {};
    if (JSON.stringify(chosen) === JSON.stringify(reading)) return;
    if (chosen.experiment !== reading?.experiment) fill(byId("report"), empty("Loading…"));
    reading = chosen;
    refresh();
  }

  choice.addEventListener("change", () => choose());
  poll(5, byId("experiments-problem"), () => listExperiments(model), (experiments) => {
    const before = running;
    running = experiments.find(({ stopped }) => !stopped);
    listed = [...(running ? [running] : []), ...experiments.filter((one) => one !== running)];
    offer(choice, listed.map(({ experiment, status }) => [experiment, `${experiment} (${status})`]));
    choice.hidden = !listed.length;
    byId("new-experiment").hidden = Boolean(running); // a model runs one at a time
    choose(running && running.experiment !== before?.experiment ? running.experiment : choice.value);
  });
}

function reportView({ model, experiment, status, problem, started, stopped, arms, primary, analysis }) {
  const { metrics, sample_ratio: ratio, dropped_exposures: dropped } = analysis;
  const moved = analysis.arms.reduce((total, arm) => total + arm.moved_users, 0);
  return [
    el("div", { class: "summary" },
      badge(status, TONES[status]),
      hint(stopped ? `${moment(started)} to ${moment(stopped)}` : `Since ${moment(started)}`),
      !ratio.flagged && hint(ratio.p_value === null ? "Too few users to check the sample ratio" : "Sample ratio fits"),
      !stopped && button("Stop", `Stop experiment ${experiment}`, () => stop(model, experiment)),
    ),
    problem && notice(`Nobody is enrolled. ${problem}`, "warn"),
    ratio.flagged && notice(`Sample ratio mismatch (${pValue(ratio)}): some exposures are missing or extra.`, "bad"),
    dropped > 0 && notice(`The state fell too far behind, so the default answered ${plural(dropped, "request")} in no arm.`, "warn"),
    metrics.length > 1 &&
      el("div", { class: "summary verdict" }, el("h3", {}, "Verdict"), verdictBadge(analysis), hint(analysis.reason)),
    armsTable(arms, analysis),
    moved > 0 && hint(`A change of weights moved ${plural(moved, "user")}. What they did after that is left out.`),
    metrics.map((metric) => metricView(metric, primary, metrics.length === 1)),
    metrics.length
      ? hint("The intervals hold however often you look. ",
          "A true difference as large as “Could detect” would be found 4 times in 5 by now.")
      : empty("No outcomes have been posted yet."),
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
  await change(`Stopping “${experiment}”`, send, () => ({ text: `Stopped “${experiment}”.` }));
}
