// Predictions that have no view of their own: tensors, and whatever hooks and chains return.

import { count, element, headline, number, quiet } from "./dom.js";
import { stringify } from "./json.js";

const LONGEST_JSON = 20_000;
const MOST_ROWS = 5;
const MOST_PICTURES = 24;
const PICTURE_STARTS = { iVBORw0KGgo: "png", "/9j/": "jpeg", R0lGOD: "gif" }; // in base64

export function jsonBlock(value) {
  const text = stringify(value);
  const block = element("pre", { tabIndex: 0 }, text.slice(0, LONGEST_JSON));
  if (text.length <= LONGEST_JSON) return block;
  return element("div", {}, block, quiet(`These are the first ${count(LONGEST_JSON)} of ${count(text.length)} characters. The command below gives them all.`));
}

/** For each output that is a list of scores, where the largest is. */
export function tensors({ outputs }, predictions) {
  const lines = predictions.slice(0, MOST_ROWS).flatMap((prediction, row) =>
    outputs.flatMap(({ name, dtype, shape }) => {
      const values = outputs.length > 1 ? prediction[name] : prediction;
      if (!(dtype.startsWith("float") && shape.length === 1 && values?.length > 1)) return [];
      const best = values.reduce((top, value, index) => (value > values[top] ? index : top), 0);
      const place = predictions.length > 1 ? `Row ${row}: the` : "The";
      return [headline(`${place} largest value of ${name} is at index ${best} (${number(values[best])})`)];
    }),
  );
  const more = lines.length && predictions.length > MOST_ROWS ? [quiet(`These are the first ${MOST_ROWS} of ${count(predictions.length)} rows.`)] : [];
  return [...lines, ...more, jsonBlock(predictions)];
}

function pictureUrls(value) {
  if (typeof value === "object" && value !== null) return Object.values(value).flatMap(pictureUrls);
  const start = typeof value === "string" && Object.keys(PICTURE_STARTS).find((each) => value.startsWith(each));
  return start ? [`data:image/${PICTURE_STARTS[start]};base64,${value}`] : [];
}

/** Bytes come as base64. Those that are pictures are also shown. */
export function ownFormat(predictions) {
  const urls = pictureUrls(predictions);
  const pictures = urls.slice(0, MOST_PICTURES).map((src) => element("img", { src, alt: "A picture in the answer" }));
  const more = urls.length > MOST_PICTURES ? [quiet(`These are the first ${MOST_PICTURES} of ${count(urls.length)} pictures.`)] : [];
  return [...(urls.length ? [element("div", { className: "previews" }, ...pictures)] : []), ...more, jsonBlock(predictions)];
}
