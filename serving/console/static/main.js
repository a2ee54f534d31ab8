// Finds the model that the address names, and starts its panels. Another model is another page.

import { get, route } from "./api.js";
import { byId, el, fill } from "./dom.js";
import { startExperiments } from "./experiments.js";
import { startExplain } from "./explain.js";
import { startPauses } from "./pauses.js";
import { startPreview } from "./preview.js";
import { poll } from "./refresh.js";
import { offerVersions, startRequest } from "./request.js";
import { startTraffic } from "./traffic.js";
import { showVersions } from "./versions.js";

let model = new URLSearchParams(location.search).get("model");

async function read() {
  const { models } = await get("models").finally(() => (byId("opening").hidden = true));
  if (!models.length) throw new Error("No model is loaded. Load one with POST /models.");
  model ??= models[0].modelName;
  const link = ({ modelName: name }) => el("a", { href: route`?model=${name}`, "aria-current": name === model && "page" }, name);
  fill(byId("models"), models.map(link));
  const entry = models.find(({ modelName }) => modelName === model);
  if (!entry) throw new Error(`There is no model “${model}”. Choose one above.`);
  const [loaded, catalog] = await Promise.all([get(route`models/${model}/all`), get(route`catalog/${model}`)]);
  return { available: entry.available, loaded, catalog };
}

let showPauses;

function show({ available, loaded, catalog }) {
  offerVersions(loaded);
  if (byId("panels").hidden) {
    byId("panels").hidden = false;
    document.title = `${model} · silvergrace console`;
    startRequest(model);
    startPreview(model, startExplain(model));
    startTraffic(model);
    startExperiments(model);
    showPauses = startPauses(model);
  }
  showPauses(catalog);
  showVersions(model, available, loaded, catalog.versions);
}

poll(5, byId("host-problem"), read, show);
