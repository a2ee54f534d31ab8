// The store's versions: loading, promoting, rolling back and unloading.

import { call, get, route } from "./api.js";
import { change, confirmed } from "./changes.js";
import { badge, button, byId, fill, literal, notice, quoted, table } from "./dom.js";
import { listExperiments } from "./experiments.js";
import { count, moment, plural } from "./format.js";

const COLUMNS = [["Version"], ["State"], ["Model"], ["Catalog as of"], ["Fresh items", "number"], ["Actions", "action"]];
const order = new Intl.Collator("en", { numeric: true }).compare;

export function showVersions(model, available, loaded, catalogs = {}) {
  const standard = loaded.find((one) => one.default).modelVersion;
  const versions = [...new Set([...available, ...loaded.map((one) => one.modelVersion)])].sort(order).reverse();
  const row = (version) => {
    const held = loaded.find((one) => one.modelVersion === version);
    const catalog = held && Object.hasOwn(catalogs, version) ? catalogs[version] : null;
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
        held && !held.default && button("Unload", `Unload version ${version}`, () => unload(model, version)),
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
  const send = async () => {
    // Until a default has been set, the host switches to the highest version that is loaded.
    const [present] = await get(route`models/${model}`);
    await setDefault(model, present.modelVersion);
    return call("POST", route`models?url=${`${model}/${version}.pt`}`);
  };
  await change(`Loading version ${version}`, send, (reply) => ({ text: `Version ${version} is loaded.${edits(reply)}` }));
}

function edits({ edits_held: held, edits_overridden: overridden }) {
  return held || overridden ? ` Edits hold for ${plural(held, "item")}, and its table overrides those of ${count(overridden)}.` : "";
}

const runningOn = async (model) => (await listExperiments(model)).find(({ stopped }) => !stopped);

async function unload(model, version) {
  const effect = "Its memory is freed, and requests that name it get 404. Its file stays, but a switch must then load it.";
  const details = runningOn(model).then((running) =>
    running?.arms.some((arm) => arm.version === version) &&
    notice(`Experiment “${running.experiment}” has an arm on this version. Stop the experiment first.`, "warn"));
  if (!(await confirmed(`Unload version ${version} of ${model}?`, effect, "Unload", details))) return;
  const send = () => call("DELETE", route`models/${model}/${version}`);
  await change(`Unloading version ${version}`, send, () => ({ text: `Version ${version} is unloaded.` }));
}

async function makeDefault(model, version, verb, action) {
  const effect = "Once it is warm, it answers every request that names no version. The present default stays loaded.";
  if (!(await confirmed(`${action} of ${model}?`, effect, verb, fateOfExperiment(model, version)))) return;
  const tell = (reply) => ({ text: `Version ${version} is now the default.${edits(reply)}` });
  await change(`Switching to version ${version}`, () => setDefault(model, version), tell);
}

/** What a switch to this version does to the running experiment. An arm that names no version follows the default. */
async function fateOfExperiment(model, version) {
  const [running, loaded] = await Promise.all([runningOn(model), get(route`models/${model}/all`)]);
  if (!running) return notice("No experiment is running.");
  const modes = loaded.find((one) => one.modelVersion === version)?.modes;
  const following = running.arms.filter((arm) => !arm.version);
  const named = (arms) => `${arms.length === 1 ? "arm" : "arms"} ${arms.map(({ name }) => quoted(name)).join(", ")}`;
  const unserved = following.filter(({ mode }) => mode && modes && !modes.includes(mode));
  const fate = (text) => notice(`Experiment “${running.experiment}” ${text}`, "warn");
  if (unserved.length) return fate(`will be suspended, as version ${version} lacks the mode of ${named(unserved)}.`);
  if (!following.length) return fate("goes on, and its users stay on the versions that its arms name.");
  const risk = !modes && following.some(({ mode }) => mode) ? " It will be suspended if that version lacks an arm's mode." : "";
  return fate(`goes on, but ${named(following)} will move to version ${version}, so its results will mix two versions.${risk}`);
}
