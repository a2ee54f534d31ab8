// The catalog's browser: searching, paging, and acting on what is found.

import { badge, button, byId, el, empty, fill, folded, hint, literal, onSubmit, table } from "./dom.js";
import { clock, count, moment, plural } from "./format.js";
import { findItems } from "./items.js";
import { pauseButton, resumeButton } from "./pauses.js";
import { latest, onChange, problem } from "./refresh.js";

const OWNERS = ["campaign", "advertiser"];
const TONES = { serving: "good", paused: "warn", withheld: "bad" };
const EXAMPLES = { item: "An item's id", campaign: "A campaign's id", advertiser: "An advertiser's id", filter: "price < 20" };
const COLUMNS = [
  ["Item"],
  ["Status"],
  ["Belongs to", "owners"],
  ["Rule", "rule"],
  ["Flight"],
  ["Edits and attributes", "attributes"],
  ["Actions", "action"],
];

/** Returns a function that takes the answer of GET /catalog/{name}. `explain` takes an id. */
export function startCatalog(model, explain) {
  const [by, text, status, size] = ["by", "text", "status", "size"].map((name) => byId(`search-${name}`));
  let asked; // the search, and the `after` of each page up to the one that is wanted
  let shown = null;
  let overview = null;

  async function read() {
    const { search, trail } = asked;
    byId("items").ariaBusy = true;
    return { search, trail, ...(await findItems(model, { ...search, after: trail.at(-1) })), time: Date.now() };
  }

  function settle(page, error) {
    shown = page;
    byId("items").ariaBusy = false;
    fill(byId("catalog-problem"), error && problem(error));
    draw();
  }

  // What is on the page can still be paused while the host cannot list it.
  const refresh = latest(read, settle, (error) => settle(error.passing ? shown : null, error));

  function go(search, trail) {
    asked = { search, trail };
    refresh();
  }

  function find(kind, value) {
    [by.value, text.value] = [kind, value];
    text.placeholder = EXAMPLES[kind];
    go({ by: kind, text: value, status: status.value, limit: Number(size.value) }, [null]);
  }

  function draw() {
    const actions = { model, explain, find, isPaused: (kind, id) => Boolean(overview?.paused[`${kind}_ids`].includes(id)) };
    fill(byId("catalog-time"), shown && `The default version, at ${clock(shown.time)}`);
    fill(byId("found"), shown && summary(shown, actions));
    const rows = shown?.items.map((one) => row(one, actions));
    fill(byId("items"), rows && (rows.length ? table("Items", COLUMNS, rows) : empty(nothing(shown))));
    byId("pager").hidden = !shown?.count;
    byId("previous").ariaDisabled = !(shown?.trail.length > 1); // a disabled button would drop the focus
    byId("next").ariaDisabled = !shown?.next;
    fill(byId("page"), rows?.length > 0 && range(shown));
  }

  onSubmit(byId("search"), () => find(by.value, text.value));
  by.addEventListener("change", () => (text.placeholder = EXAMPLES[by.value]));
  status.addEventListener("change", () => byId("search").requestSubmit());
  size.addEventListener("change", () => go({ ...asked.search, limit: Number(size.value) }, [null]));
  byId("previous").addEventListener("click", () => shown.trail.length > 1 && go(shown.search, shown.trail.slice(0, -1)));
  byId("next").addEventListener("click", () => shown.next && go(shown.search, [...shown.trail, shown.next]));
  onChange(refresh);
  find(by.value, text.value);

  // A search reads the whole catalog, so it is not polled. Another operator's pause is reason enough to repeat it.
  return (next) => {
    const pausesOf = ({ paused, paused_counts: counts }) => JSON.stringify([paused, counts]);
    if (overview && pausesOf(overview) !== pausesOf(next)) refresh();
    overview = next;
    draw();
  };
}

function nothing({ count: total }) {
  return total ? "This page has become empty. Go back, or search again." : "Nothing matches. Ids must match in full, case included.";
}

function range({ search, trail, items, count: total }) {
  const before = (trail.length - 1) * search.limit;
  return `${count(before + 1)} to ${count(before + items.length)} of ${count(total)}`;
}

function summary({ search: { by, text, status }, count: total }, { model, isPaused }) {
  const id = text.trim();
  const whole = id && OWNERS.includes(by) && (isPaused(by, id) ? resumeButton : total > 0 && pauseButton);
  return [
    el("p", {},
      plural(total, "item"),
      id && [{ item: " with the id ", filter: " where " }[by] ?? ` of ${by} `, literal(id)],
      status && `, ${status.replaceAll("_", " ")}`,
    ),
    whole && whole(model, by, id, `${whole === pauseButton ? "Pause" : "Resume"} ${by}`),
  ];
}

function row({ status, item, edited }, { model, explain, find, isPaused }) {
  const { item_id: id, title, targeting, start, end, campaign_id, advertiser_id, ...attributes } = item;
  const owners = OWNERS.flatMap((kind) => [item[`${kind}_id`] ?? []].flat().map((owner) => [kind, String(owner)]));
  const holders = status === "paused" ? owners.filter(([kind, owner]) => isPaused(kind, owner)) : [];
  // The list of pauses is cut short, so a paused item that has no other cause has a pause of its own.
  const own = isPaused("item", id) || (status === "paused" && !holders.length);
  const link = ([kind, owner]) => el("p", {}, el("span", { class: "hint" }, kind), " ",
    button(literal(owner), `Find ${kind} ${owner}`, () => find(kind, owner), "link"));
  return [
    [title && el("p", { class: "title" }, el("bdi", {}, title)), literal(id)],
    [badge(status.replaceAll("_", " "), TONES[status]), holders.map(([kind]) => hint(`by its ${kind}`))],
    owners.length ? owners.map(link) : hint("None"),
    targeting ? el("div", { class: "scroll" }, literal(targeting)) : hint("Everyone"),
    start || end ? [edge("From", start), edge("Until", end)] : hint("Always"),
    [edited.length > 0 && el("p", {}, badge("edited", "accent"), " ", literal(edited.join(", "))), attributeList(id, attributes)],
    [
      own ? resumeButton(model, "item", id) : status !== "deleted" && pauseButton(model, "item", id),
      button("Why not served?", `Why not served? ${id}`, () => explain(id)),
    ],
  ];
}

const edge = (word, time) => time && el("p", {}, `${word} ${moment(time, true)}`);

function attributeList(id, attributes) {
  const given = Object.entries(attributes).filter(([, value]) => value !== null);
  const spelt = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const pair = ([name, value]) => [el("dt", {}, literal(name)), el("dd", {}, literal(spelt(value)))];
  return given.length > 0 && folded(plural(given.length, "attribute"), `Attributes of ${id}`, el("dl", {}, given.map(pair)));
}
