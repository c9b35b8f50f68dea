// JSON whose integers stay exact. JavaScript's own numbers round those above 2^53.

const STRING = String.raw`"(?:[^"\\]|\\.)*"`;
const STRING_OR_NUMBER = new RegExp(String.raw`${STRING}|-?\d[\d.eE+-]*`, "g");
const LONG_INTEGER = /^-?\d{16,}$/;
const MARK = "ortserve:integer";

/** A long integer becomes a BigInt. */
export function parse(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  const marked = text.replace(STRING_OR_NUMBER, (token) => (LONG_INTEGER.test(token) ? `{"${MARK}":"${token}"}` : token));
  return JSON.parse(marked, (_, value) => (value?.[MARK] ? BigInt(value[MARK]) : value));
}

export function isListOrObject(text) {
  try {
    return JSON.parse(text) instanceof Object;
  } catch {
    return false;
  }
}

/** On one line, with a space after each comma and colon. */
export function stringify(value) {
  if (Array.isArray(value)) return `[${value.map(stringify).join(", ")}]`;
  if (typeof value === "bigint") return String(value);
  if (typeof value !== "object" || value === null) return JSON.stringify(value);
  const fields = Object.entries(value).map(([key, each]) => `${JSON.stringify(key)}: ${stringify(each)}`);
  return `{${fields.join(", ")}}`;
}
