// Paths are relative, so that the console also works behind a proxy that adds a prefix.

import { parse } from "./json.js";

const STORED_KEY = "ortserve-key";
const STATUS_TIMEOUT_MS = 20_000;

export const storedKey = () => sessionStorage.getItem(STORED_KEY);
export const keepKey = (key) => sessionStorage.setItem(STORED_KEY, key.trim());
export const forgetKey = () => sessionStorage.removeItem(STORED_KEY);
export const modelPath = (route, model) => `${route}/${encodeURIComponent(model)}`;

export function predictPath(model, query = {}) {
  const search = String(new URLSearchParams(query));
  return modelPath("predict", model) + (search && `?${search}`);
}

/** A header holds bytes, and the server compares the key's UTF-8. */
export const keyHeader = (key) => (key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {});

/** Resolves with the response's text. Rejects with the server's own message, and its `status`. A null `signal` waits for ever. */
export async function ask(path, options = {}) {
  const headers = { "X-Ortserve-Console": "1", ...keyHeader(storedKey()) };
  let response, text;
  try {
    response = await fetch(path, { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS), ...options, headers });
    text = await response.text();
  } catch {
    throw new Error("The server does not answer.");
  }
  if (response.ok) return text;
  const isOurs = response.headers.get("Content-Type") === "application/json";
  const message = (isOurs && parse(text).error?.message) || `The server, or a proxy in front of it, answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const askJson = async (path, options) => parse(await ask(path, options));
