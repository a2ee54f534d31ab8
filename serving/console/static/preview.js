// One request's results in every mode, side by side.

import { call, get, route } from "./api.js";
import { badge, byId, el, empty, fill, hint, literal, notice } from "./dom.js";
import { count, fitted, plural, tenths } from "./format.js";
import { latest, onChange } from "./refresh.js";
import { readRequest } from "./request.js";

const MOST_ROWS = 200;

export function startPreview(model, explain) {
  const run = latest(() => ask(model), (answers) => show(answers, explain), fail);
  byId("preview").addEventListener("submit", (event) => (event.preventDefault(), run()));
  byId("request").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("preview").requestSubmit();
  });
  byId("version").addEventListener("change", run);
  onChange(run);
  run();
}

async function ask(model) {
  const { version, body } = readRequest();
  byId("modes").ariaBusy = true;
  fill(byId("preview-status"), "Running…");
  // The default may have changed since the page last looked.
  const [{ modes }] = await get(version ? route`models/${model}/${version}` : route`models/${model}`);
  const answers = [];
  for (const mode of modes) { // in turn, so that no mode's time includes another's
    const answer = await call("POST", route`preview/${model}`, body(mode)).catch((error) => ({ error }));
    answers.push({ ...answer, mode });
  }
  if (answers.every(({ error }) => error)) throw answers.at(-1).error;
  return answers;
}

function settle(status, problem, columns) {
  byId("modes").ariaBusy = false;
  byId("request").ariaInvalid = Boolean(problem);
  fill(byId("preview-status"), status);
  fill(byId("request-problem"), problem);
  fill(byId("modes"), columns);
}

const fail = (error) => settle("", notice(error.message, "bad"), empty("No results, as the request failed."));

function show(answers, explain) {
  const found = answers.filter(({ ids }) => ids).map(({ mode, ids }) => ({ mode, ids: new Set(ids) }));
  const all = new Set(found.flatMap(({ ids }) => [...ids]));
  const common = [...all].filter((id) => found.every(({ ids }) => ids.has(id)));
  const status = plural(all.size, "item") + (found.length > 1 ? `, ${count(common.length)} in every mode` : "");
  settle(status, null, answers.map((answer) => column(answer, found.filter(({ mode }) => mode !== answer.mode), explain)));
}

function column({ mode, error, ids, scores, sources, titles, ms }, others, explain) {
  const heading = el("header", {}, el("h3", {}, mode), !error && hint(`${plural(ids.length, "result")} · ${tenths(ms)} ms`));
  const group = (...content) => el("div", { class: "mode", role: "group", "aria-label": mode }, heading, content);
  if (error) return group(notice(error.message, "warn"));
  if (!ids.length) return group(empty("Nothing is eligible. Explain an item to see why."));

  const score = fitted(scores, 4);
  const row = (id, index) => {
    const alone = others.length > 0 && !others.some((other) => other.ids.has(id));
    return el("li", {}, el("button", { type: "button", title: "Explain this item", click: () => explain(id, mode) },
      el("span", { class: "rank" }, index + 1),
      el("bdi", { class: "title" }, titles?.[index] || id),
      el("span", { class: "score" }, score(scores[index])),
      el("span", { class: "facts" },
        literal(id),
        alone && badge("only here", "accent"),
        el("span", { class: "source" }, sources[index]),
      ),
    ));
  };
  const shared = others.map((other) => `${count(ids.filter((id) => other.ids.has(id)).length)} with ${other.mode}`);
  return group(
    shared.length > 0 && hint(`Shares ${shared.join(", ")}`),
    el("ol", { class: "scroll" }, ids.slice(0, MOST_ROWS).map(row)),
    ids.length > MOST_ROWS && hint(`The first ${MOST_ROWS} are shown.`),
  );
}
