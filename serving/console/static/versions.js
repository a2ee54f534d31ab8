// The store's versions: loading, promoting and rolling back.

import { call, get, route } from "./api.js";
import { badge, button, byId, confirmed, fill, literal, table } from "./dom.js";
import { count, moment } from "./format.js";
import { change } from "./refresh.js";

const COLUMNS = [["Version"], ["State"], ["Model"], ["Catalog as of"], ["Fresh items", "number"], ["Actions", "action"]];
const order = new Intl.Collator("en", { numeric: true }).compare;

export function showVersions(model, available, loaded, catalogs) {
  const standard = loaded.find((one) => one.default).modelVersion;
  const versions = [...new Set([...available, ...loaded.map((one) => one.modelVersion)])].sort(order).reverse();
  const row = (version) => {
    const held = loaded.find((one) => one.modelVersion === version);
    const catalog = held && catalogs[version];
    const verb = order(version, standard) > 0 ? "Promote" : "Roll back";
    const action = `${verb}${verb === "Promote" ? "" : " to"} version ${version}`;
    return [
      version,
      state(held),
      held ? literal(held.model_version) : "–",
      catalog ? moment(catalog.catalog_as_of) : "–",
      count(catalog?.fresh_items),
      [
        !held && button("Load", `Load version ${version}`, () => load(model, version)),
        version !== standard && button(verb, action, () => makeDefault(model, version, verb, action)),
      ],
    ];
  };
  fill(byId("versions"), table("Versions", COLUMNS, versions.map(row)));
}

function state(held) {
  if (!held) return badge("in store");
  return [
    held.default ? badge("default", "good") : badge("loaded", "accent"),
    held.workers.some(({ status }) => status !== "READY") && badge("restarting", "warn"),
  ];
}

const setDefault = (model, version) => call("PUT", route`models/${model}/${version}/set-default`);

async function load(model, version) {
  const effect = "It takes memory on the device. The present default is set as the default, so it keeps the traffic.";
  if (!(await confirmed(`Load version ${version} of ${model}?`, effect, "Load"))) return;
  await change(byId("versions-status"), `Loading and warming version ${version}…`, `Version ${version} is loaded.`, async () => {
    // Until a default has been set, the host switches to the highest version that is loaded.
    const [present] = await get(route`models/${model}`);
    await setDefault(model, present.modelVersion);
    await call("POST", route`models?url=${`${model}/${version}.pt`}`);
  });
}

async function makeDefault(model, version, verb, action) {
  const effect = "Once it is warm, it answers every request that names no version. The present default stays loaded.";
  if (!(await confirmed(`${action} of ${model}?`, effect, verb))) return;
  const [doing, done] = [`Switching to version ${version}…`, `Version ${version} is now the default.`];
  await change(byId("versions-status"), doing, done, () => setDefault(model, version));
}
