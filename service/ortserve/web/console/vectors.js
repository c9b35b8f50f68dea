// How similar some inputs' vectors are.

import { bar } from "./bars.js";
import { byId, element, quiet, table } from "./dom.js";
import { jsonBlock } from "./raw.js";

const NAME_COLUMN_PX = 100;
const SCORE_COLUMN_PX = 50;
const LONGEST_CHOICE = 60;

function cosine(first, second) {
  const dot = (a, b) => [...a].reduce((sum, [index, value]) => sum + value * (b.get(index) ?? 0), 0);
  return dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second)) || 0;
}

function eachWithEach(names, vectors) {
  const rows = vectors.map((own, row) => [
    element("span", { dir: "auto" }, names[row]),
    ...vectors.map((other) => {
      const similarity = cosine(own, other);
      const cell = element("span", { className: "shaded" }, similarity.toFixed(2));
      cell.style.setProperty("--share", `${100 * Math.max(similarity, 0)}%`);
      return cell;
    }),
  ]);
  const grid = table(["Cosine similarity", ...vectors.map((_, index) => String(index + 1))], rows);
  return [element("div", { className: "scrolls similarities", tabIndex: 0 }, grid)];
}

function oneWithAll(names, vectors) {
  const choice = element("select", {}, ...names.map((name) => element("option", {}, [...name].slice(0, LONGEST_CHOICE).join(""))));
  const list = element("div");
  choice.onchange = () => {
    const scored = vectors.map((each, index) => ({ label: names[index], share: cosine(vectors[choice.selectedIndex], each) }));
    list.replaceChildren(...scored.sort((a, b) => b.share - a.share).map((each) => bar({ ...each, text: each.share.toFixed(2) })));
  };
  choice.onchange();
  return [element("label", {}, "Cosine similarity to", choice), list];
}

/** A vector is a list of numbers or, if it is sparse, of indices with their values. */
export function similarities(items, predictions) {
  const isSparse = typeof predictions[0][0] !== "number";
  const size = isSparse ? `${predictions.map((each) => each.length).join(", ")} values that are not zero` : `${predictions[0].length} dimensions`;
  const details = element("details", {}, element("summary", {}, `The vectors: ${size}`), jsonBlock(predictions));
  if (predictions.length === 1) return [quiet("Give several inputs to see how similar they are."), details];
  const vectors = predictions.map((each) => new Map(isSparse ? each.map((x) => [x.index, x.value]) : each.entries()));
  const names = items.map((item, index) => `${index + 1}. ${item.file?.name ?? item}`);
  const fits = NAME_COLUMN_PX + vectors.length * SCORE_COLUMN_PX <= byId("result").clientWidth;
  return [...(fits ? eachWithEach : oneWithAll)(names, vectors), details];
}
