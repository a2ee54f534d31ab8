// Calls to the management port, and the notice that it does not answer.

import { byId, fill, notice } from "./dom.js";
import { clock } from "./format.js";
import { askForToken, credentials } from "./token.js";

const READ_SECONDS = 30;
const LONGEST_PATH = 8000; // the host reads no more of a request's first line
const GATEWAY = [502, 503, 504];

let answered = null;

/** A template tag that encodes the names in a path. Paths are relative, so a proxy may add a prefix. */
export function route(parts, ...names) {
  const dots = names.find((name) => name === "." || name === ".."); // a browser follows these, even when encoded
  if (dots) throw new Error(`“${dots}” cannot be a name.`);
  return String.raw(parts, ...names.map(encodeURIComponent));
}

/** A query string, without the parameters that have no value. */
export function query(parameters) {
  return `?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value || value === 0))}`;
}

/** `passing` marks a failure that may end by itself, and `lost` one that had no answer from the host. */
const failure = (message, marks) => Object.assign(new Error(message), marks);

function lost() {
  const age = answered ? ` The page shows what it knew at ${clock(answered)}.` : "";
  fill(byId("connection"), notice(`The host does not answer. Check that it is running.${age}`, "bad"));
  return failure("Waiting for the host…", { lost: true, passing: true });
}

/** `body` is JSON text. A failure throws an Error whose message is for the operator. */
export async function call(method, path, body) {
  if (path.length > LONGEST_PATH) throw new Error("That is too long for an address. Shorten it.");
  const sent = credentials();
  let response, text;
  try {
    const signal = method === "GET" ? AbortSignal.timeout(READ_SECONDS * 1000) : null; // a load may take minutes
    response = await fetch(path, { method, body, headers: sent, cache: "no-store", signal });
    text = await response.text();
  } catch (error) {
    if (error.name !== "TimeoutError") throw lost();
    throw failure(`The host took more than ${READ_SECONDS} seconds. Trying again…`, { passing: true });
  }
  const fromHost = response.headers.get("Content-Type")?.startsWith("application/json");
  if (!fromHost && GATEWAY.includes(response.status)) throw lost();
  answered = Date.now();
  fill(byId("connection"));
  if (response.status === 401) {
    if (sent.Authorization === credentials().Authorization) await askForToken();
    return call(method, path, body);
  }
  if (!fromHost) throw new Error(`Something other than the host answered, with status ${response.status}. Check the proxy.`);
  const answer = JSON.parse(text);
  if (!response.ok) throw failure(answer.message, { passing: GATEWAY.includes(response.status) });
  return answer;
}

export const get = (path) => call("GET", path);
