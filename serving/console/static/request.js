// The request that the operator writes. It stays text, since JavaScript would round an integer beyond 2^53.

import { byId, offer } from "./dom.js";
import { keep, recall } from "./kept.js";

const STRING = /"[^"\\]*(?:\\.[^"\\]*)*"/;
const STRUCTURE = new RegExp(`${STRING.source}|[{}[\\],]`, "g");

const editor = byId("request");
let loaded = [];

export function startRequest(model) {
  editor.addEventListener("input", () => keep(`request ${model}`, editor.value));
  editor.value ||= recall(`request ${model}`) || starter();
}

function starter() {
  const { modes, width } = loaded.find((one) => one.default);
  // A model published without events needs a vector.
  const source = modes.includes("generative") ? '"history": []' : `"vector": [${Array(width).fill(1).join(", ")}]`;
  return `{\n  "k": 5,\n  "user": {"country": "US", "age": 31},\n  ${source}\n}`;
}

export function offerVersions(versions) {
  loaded = versions;
  const standard = loaded.find((one) => one.default).modelVersion;
  offer(byId("version"), [["", `Default (${standard})`], ...loaded.map((one) => [one.modelVersion, one.modelVersion])]);
}

/** Checks a request's text. Returns a function of a mode and more fields, which gives the JSON of a call. */
export function bodyOf(text) {
  let parsed;
  try {
    parsed = JSON.parse(text);
  } catch (error) {
    throw new Error(`The request is not valid JSON. ${error.message}`);
  }
  if (parsed === null || typeof parsed !== "object" || Array.isArray(parsed)) {
    throw new Error('A request is an object, such as {"k": 5}.');
  }
  const others = members(text).filter((member) => JSON.parse(member.match(STRING)[0]) !== "mode");
  return (mode, fields) => {
    const request = [...others, `"mode": ${JSON.stringify(mode)}`];
    return `{${[`"request": {${request.join(",")}}`, ...members(JSON.stringify(fields))].join(",")}}`;
  };
}

/** The text of each `"name": value` of an object in valid JSON. */
function members(text) {
  const found = [];
  let [depth, start] = [0, 0];
  for (const { 0: mark, index } of text.matchAll(STRUCTURE)) {
    if (depth === 1 && (mark === "," || mark === "}")) found.push(text.slice(start, index));
    if (depth === 0 || (depth === 1 && mark === ",")) start = index + 1;
    if (mark === "{" || mark === "[") depth += 1;
    if (mark === "}" || mark === "]") depth -= 1;
  }
  return found.filter((member) => member.trim());
}
