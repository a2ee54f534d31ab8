// Asking the catalog for items.

import { get, query, route } from "./api.js";

/** The column `campaign_id` or `advertiser_id` has this value. Doubling is the rule language's only escape. */
function equals(column, id) {
  const quote = /[‘’]/.test(id) ? '"' : "'"; // a rule takes curly quotes of its own kind for a typing mistake
  return `${column} = ${quote}${id.replaceAll(quote, quote + quote)}${quote}`;
}

/** One page of GET /catalog/{name}/items. `by` is "item", "campaign", "advertiser" or "filter". */
export function findItems(model, { by, text, status, limit, after }) {
  const wanted = text.trim() && (by === "item" ? { id: text } : { filter: by === "filter" ? text : equals(`${by}_id`, text) });
  return get(route`catalog/${model}/items` + query({ ...wanted, status, limit, after }));
}
