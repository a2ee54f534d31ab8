// Finds the model that the address names, and starts its panels. Another model is another page.
// Each panel reads for itself, so that a state which cannot be read does not hide the traffic.

import { get, query, route } from "./api.js";
import { startCatalog } from "./catalog.js";
import { byId, el, fill, quoted } from "./dom.js";
import { startExperiments } from "./experiments.js";
import { startExplain } from "./explain.js";
import { startPauses } from "./pauses.js";
import { startPreview } from "./preview.js";
import { startProposal } from "./proposal.js";
import { announceChange, poll } from "./refresh.js";
import { startReplicas } from "./replicas.js";
import { offerVersions, startRequest } from "./request.js";
import { startTraffic } from "./traffic.js";
import { showVersions } from "./versions.js";

let model = new URLSearchParams(location.search).get("model");
let versions, overview, offerArms;

async function read() {
  const { models } = await get("models").finally(() => (byId("opening").hidden = true));
  const link = ({ modelName: name }) => el("a", { href: query({ model: name }), "aria-current": name === model && "page" }, name);
  model ??= models[0]?.modelName;
  fill(byId("models"), models.map(link));
  if (!models.length) throw new Error("No model is loaded. Load one with POST /models.");
  const entry = models.find(({ modelName }) => modelName === model);
  if (!entry) throw new Error(`There is no model ${quoted(model)}. Choose one above.`);
  return { available: entry.available, loaded: await get(route`models/${model}/all`) };
}

const drawVersions = () => showVersions(model, versions.available, versions.loaded, overview?.versions);

function start() {
  byId("panels").hidden = byId("jumps").hidden = false;
  document.title = `${model} · silvergrace console`;
  const explainer = startExplain(model);
  const listeners = [startPauses(model), startCatalog(model, explainer.explain), drawVersions];
  poll(5, byId("pauses-problem"), () => get(route`catalog/${model}`), (answer) => {
    overview = answer;
    for (const listener of listeners) listener(answer);
  });
  startRequest(model);
  startPreview(model, explainer);
  startTraffic(model);
  startReplicas(model);
  startExperiments(model);
  offerArms = startProposal(model);
}

function show(answer) {
  const routing = ({ loaded }) => JSON.stringify(loaded.map((one) => [one.modelVersion, one.model_version, one.default]));
  const switched = versions && routing(versions) !== routing(answer);
  versions = answer;
  offerVersions(versions.loaded);
  if (byId("panels").hidden) start();
  offerArms(versions.loaded);
  drawVersions();
  if (switched) announceChange(); // perhaps by another operator
}

poll(5, byId("host-problem"), read, show);
