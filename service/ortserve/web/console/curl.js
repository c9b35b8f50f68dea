// A request as a command for a terminal.

import { modelPath, predictPath } from "./server.js";

const LONGEST_ARGUMENT = 4000;
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** If the key's variable is not set, the shell stops with this message instead of sending the request. */
export const KEY_FROM_VARIABLE = '"Authorization: Bearer ${ORTSERVE_API_KEY:?set it to your API key}"';
export const keyAsText = (key) => shellWord(`Authorization: Bearer ${key}`);

export function curlCommand(model, { body, files, query, isExample }, keyHeader) {
  const curl = (path) => `curl ${shellWord(new URL(path, document.baseURI).href)}${keyHeader ? ` -H ${keyHeader}` : ""}`;
  const predict = curl(predictPath(model, query));
  if (files?.length > 1) return [predict, ...files.map(({ name }) => shellWord(`file=@"${name.replace(/["\\]/g, "\\$&")}"`))].join(" -F ");
  if (files) return `${predict} --data-binary ${shellWord(`@${files[0].name}`)}`;
  if (body.length <= LONGEST_ARGUMENT) return `${predict} -d ${shellWord(body)}`;
  if (isExample) return `${curl(`${modelPath("models", model)}/example`)} -s | ${predict} -d @-`;
  // A shell limits the size of an argument, but not of a here-document. No line of it can be END once each is indented.
  return `${predict} --data-binary @- <<'END'\n${body.replaceAll("\n", "\n ")}\nEND`;
}
