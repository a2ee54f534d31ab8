// One request's results in every mode, side by side. They keep the request and the version that made them.

import { call, get, route } from "./api.js";
import { badge, byId, el, empty, fill, hint, literal, notice, onSubmit } from "./dom.js";
import { count, fitted, plural, tenths } from "./format.js";
import { latest, onChange, problem } from "./refresh.js";
import { bodyOf } from "./request.js";

const MOST_ROWS = 200;

/** `explainer` is what `startExplain` returned. */
export function startPreview(model, explainer) {
  const editor = byId("request");
  let submitted = editor.value; // a change on the host runs this again, whatever has been typed since
  let shown = null;

  const compare = () => {
    const outdated = shown && shown.text !== editor.value;
    fill(byId("outdated"), outdated && el("p", { class: "notice warn" }, "Not run yet. The results are for ", oneLine(shown.text)));
  };

  function settle(run, error) {
    shown = run;
    byId("modes").ariaBusy = false;
    editor.ariaInvalid = Boolean(error && !error.passing);
    fill(byId("request-problem"), error && problem(error));
    fill(byId("preview-status"), run && `Version ${run.version}: ${overlap(run.answers)}`);
    fill(byId("modes"), run ? columns(run.answers, explainer.explain) : empty("No results, as the request failed."));
    compare();
    explainer.follow(run);
  }

  const run = latest(() => ask(model, submitted, byId("version").value), settle, (error) => settle(null, error));
  onSubmit(byId("preview"), () => ((submitted = editor.value), run()));
  editor.addEventListener("input", compare);
  editor.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("preview").requestSubmit();
  });
  byId("version").addEventListener("change", run);
  onChange(run);
  run();
}

export const oneLine = (text) => literal(text.replace(/\s*\n\s*/g, " "));

async function ask(model, text, chosen) {
  const body = bodyOf(text);
  byId("modes").ariaBusy = true;
  // Each call names the version, since the default may change between them.
  const [{ modes, modelVersion: version }] = await get(chosen ? route`models/${model}/${chosen}` : route`models/${model}`);
  const answers = [];
  for (const mode of modes) { // in turn, so that no mode's time includes another's
    const answer = await call("POST", route`preview/${model}`, body(mode, { version })).catch((error) => ({ error }));
    if (answer.error?.passing) throw answer.error;
    answers.push({ ...answer, mode });
  }
  if (answers.every(({ error }) => error)) throw answers.at(-1).error;
  return { text, version, modes, answers };
}

const idSets = (answers) => answers.filter(({ ids }) => ids).map(({ mode, ids }) => ({ mode, ids: new Set(ids) }));

function overlap(answers) {
  const found = idSets(answers);
  const all = new Set(found.flatMap(({ ids }) => [...ids]));
  const common = [...all].filter((id) => found.every(({ ids }) => ids.has(id)));
  return plural(all.size, "item") + (found.length > 1 ? `, ${count(common.length)} in every mode` : "");
}

function columns(answers, explain) {
  const found = idSets(answers);
  return answers.map((answer) => column(answer, found.filter(({ mode }) => mode !== answer.mode), explain));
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
