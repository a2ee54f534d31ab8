// Calls to the management port.

import { askForToken, credentials } from "./token.js";

const READ_MS = 30_000;

/** A template tag that encodes the names in a path. Paths are relative, so a proxy may add a prefix. */
export const route = (parts, ...names) => String.raw(parts, ...names.map(encodeURIComponent));

/** `body` is JSON text. A failure throws an Error whose message is for the operator. */
export async function call(method, path, body) {
  const sent = credentials();
  let response, text;
  try {
    const signal = method === "GET" ? AbortSignal.timeout(READ_MS) : null; // a load may take minutes
    response = await fetch(path, { method, body, headers: sent, cache: "no-store", signal });
    text = await response.text();
  } catch {
    throw new Error("The host does not answer. Check that it is running.");
  }
  if (response.status === 401) {
    if (sent.Authorization === credentials().Authorization) await askForToken();
    return call(method, path, body);
  }
  if (!response.headers.get("Content-Type")?.startsWith("application/json")) {
    throw new Error(`Something other than the host answered, with status ${response.status}. Check the proxy.`);
  }
  const answer = JSON.parse(text);
  if (!response.ok) throw new Error(answer.message);
  return answer;
}

export const get = (path) => call("GET", path);
