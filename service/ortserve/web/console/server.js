// Paths are relative, so that the console also works behind a proxy that adds a prefix.

const STORED_KEY = "ortserve-key";

export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(STORED_KEY, key.trim());
export const modelPath = (route, model) => `${route}/${encodeURIComponent(model)}`;

/** Rejects with the server's own message, and its `status`. */
export async function ask(path, options = {}) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(STORED_KEY) ?? ""));
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const askJson = async (path, options) => (await ask(path, options)).json();
