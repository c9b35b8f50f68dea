// Labels with a bar and a figure each.

import { element, number, percent } from "./dom.js";

const FEWEST_DIGITS = 3;
const MOST_DIGITS = 9; // enough to tell any two FP32 values apart

export function bar({ label, share, text, colour }) {
  const fill = element("div", { className: "fill" });
  fill.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  const cells = [element("span", { dir: "auto" }, label), element("div", { className: "track" }, fill), element("span", {}, text)];
  const row = element("div", { className: colour ? "bar coloured" : "bar" }, ...cells);
  if (colour) row.style.setProperty("--accent", colour);
  return row;
}

export function scoreBars(scored) {
  const areShares = scored.every(({ score }) => score >= 0 && score <= 1); // a regression's scores are not
  return scored.map(({ label, score, colour }) => bar({ label, colour, share: areShares ? score : 0, text: (areShares ? percent : number)(score) }));
}

/** Best first, and with as many digits as it takes to tell the scores apart. They need not be probabilities. */
export function rankedBars(scored) {
  const ranked = scored.toSorted((a, b) => b.score - a.score);
  const scores = ranked.map(({ score }) => score);
  const written = (digits) => scores.map((score) => (Math.abs(score) < 1e-4 && score ? score.toExponential(digits - 1) : score.toPrecision(digits)));
  let digits = FEWEST_DIGITS;
  while (digits < MOST_DIGITS && new Set(written(digits)).size < new Set(scores).size) digits++;
  const texts = written(digits);
  const lowest = Math.min(scores.at(-1), 0);
  const range = Math.max(scores[0], 1) - lowest;
  return ranked.map(({ label, score }, index) => bar({ label: `${index + 1}. ${label}`, share: (score - lowest) / range, text: texts[index] }));
}
