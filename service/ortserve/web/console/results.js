// Predictions, in the view that their task names.

import { element, number, percent, quiet, table } from "./dom.js";
import { stringify } from "./json.js";

const LONGEST_JSON = 20_000;
const AROUND_ANSWER = 120; // characters of the context, on each side
const MOST_COMPARED = 30;
const MOST_ROWS = 5;

const headline = (text) => element("p", { className: "headline", dir: "auto" }, text);
const separated = (groups) => groups.flatMap((nodes, index) => (index ? [element("hr", {}), ...nodes] : nodes));

function bars(ranked) {
  const areShares = ranked.every(({ score }) => score >= 0 && score <= 1); // a regression's are not
  return ranked.map(({ label, score }) => {
    const fill = element("div", { className: "fill" });
    fill.style.width = areShares ? percent(score) : 0;
    const cells = [element("span", { dir: "auto" }, label), element("div", { className: "track" }, fill)];
    return element("div", { className: "bar" }, ...cells, element("span", {}, areShares ? percent(score) : number(score)));
  });
}

/** Shows the text from `first` to `last`. The server's offsets count code points, where JavaScript's count UTF-16 units. */
function highlighted(characters, spans, first = 0, last = characters.length) {
  const piece = (start, end) => characters.slice(start, end).join("");
  const line = element("p", { className: "marked", dir: "auto" }, first > 0 ? "… " : "");
  let done = first;
  for (const { start, end, label, score } of spans) {
    const note = element("small", {}, `${label ?? ""} ${percent(score)}`.trim());
    line.append(piece(done, start), element("mark", {}, element("span", {}, piece(start, end)), note));
    done = end;
  }
  line.append(piece(done, last), last < characters.length ? " …" : "");
  return line;
}

function entities(text, found) {
  const listed = found.map(({ word, label }) => `${word} (${label})`);
  const summary = text.length > 4 * AROUND_ANSWER && found.length ? [headline([...new Set(listed)].slice(0, MOST_COMPARED).join(", "))] : [];
  return [...summary, ...(found.length ? [] : [headline("Nothing was found.")]), highlighted([...text], found)];
}

function answer(context, found) {
  const characters = [...context];
  const first = found.start > AROUND_ANSWER ? Math.min(characters.indexOf(" ", found.start - AROUND_ANSWER) + 1 || found.start, found.start) : 0;
  const space = characters.indexOf(" ", found.end + AROUND_ANSWER);
  return [headline(found.answer), highlighted(characters, [found], first, space < 0 ? found.end + AROUND_ANSWER : space)];
}

/** Over the photo, which the browser turns upright as the server does. */
function boxes({ url }, objects) {
  const photo = element("img", { alt: "The photo, with a box around each object", src: url });
  const frame = element("div", { className: "boxes" }, photo);
  photo.onerror = () => frame.remove(); // most browsers cannot show HEIC
  photo.onload = () => {
    const [across, down] = [photo.naturalWidth, photo.naturalHeight].map((size) => (pixels) => percent(pixels / size));
    for (const { label, box: { xmin, ymin, xmax, ymax } } of objects) {
      const outline = frame.appendChild(element("div", {}, element("small", {}, label)));
      Object.assign(outline.style, { left: across(xmin), top: down(ymin), width: across(xmax - xmin), height: down(ymax - ymin) });
    }
  };
  return [frame, ...(objects.length ? bars(objects) : [headline("Nothing was found.")])];
}

const clock = (seconds) => new Date(seconds * 1000).toISOString().slice(seconds < 3600 ? 14 : 11, 19);

/** The segment that is being played is marked, and pressing one plays it. */
function transcript(player, { text, chunks }) {
  if (!text) return [headline("Nothing was heard.")];
  const lines = chunks.map((chunk) => {
    const onclick = () => {
      player.currentTime = chunk.start;
      player.play().catch(() => {}); // the player says why itself
    };
    return element("button", { type: "button", onclick }, element("small", {}, clock(chunk.start)), element("span", { dir: "auto" }, chunk.text));
  });
  const list = element("div", { className: "transcript" }, ...lines);
  player.ontimeupdate = () => {
    const now = chunks.findLastIndex(({ start, end }) => start <= player.currentTime && player.currentTime < end);
    if (now >= 0 && lines[now].ariaCurrent !== "true") list.scrollTop = lines[now].offsetTop - list.clientHeight / 3;
    lines.forEach((line, index) => (line.ariaCurrent = index === now));
  };
  return [list];
}

function cosine(first, second) {
  const dot = (a, b) => [...a].reduce((sum, [index, value]) => sum + value * (b.get(index) ?? 0), 0);
  return dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second)) || 0;
}

/** A vector is a list of numbers or, if it is sparse, of indices with their values. */
function similarities(items, predictions) {
  const isSparse = typeof predictions[0][0] !== "number";
  const size = isSparse ? `${predictions.map((each) => each.length).join(", ")} values that are not zero` : `${predictions[0].length} dimensions`;
  const details = element("details", {}, element("summary", {}, `The vectors: ${size}`), json(predictions));
  if (predictions.length === 1) return [quiet("Give several inputs to see how similar they are."), details];
  const vectors = predictions.slice(0, MOST_COMPARED).map((each) => new Map(isSparse ? each.map((x) => [x.index, x.value]) : each.entries()));
  const rows = vectors.map((own, row) => [
    element("span", { dir: "auto" }, `${row + 1}. ${items[row].file?.name ?? items[row]}`),
    ...vectors.map((other) => {
      const [similarity, cell] = [cosine(own, other), element("span", { className: "shaded" })];
      cell.style.setProperty("--share", percent(Math.max(similarity, 0)));
      return Object.assign(cell, { textContent: similarity.toFixed(2) });
    }),
  ]);
  const grid = table(["Cosine similarity", ...vectors.map((_, index) => String(index + 1))], rows);
  return [element("div", { className: "scrolls similarities", tabIndex: 0 }, grid), details];
}

/** For each output that is a list of scores, where the largest is. */
function tensors({ outputs }, predictions) {
  const lines = predictions.slice(0, MOST_ROWS).flatMap((prediction, row) =>
    outputs.flatMap(({ name, dtype, shape }) => {
      const values = outputs.length > 1 ? prediction[name] : prediction;
      if (!(dtype.startsWith("float") && shape.length === 1 && values?.length > 1)) return [];
      const best = values.reduce((top, value, index) => (value > values[top] ? index : top), 0);
      const place = predictions.length > 1 ? `Row ${row}: the` : "The";
      return [headline(`${place} largest value of ${name} is at index ${best} (${number(values[best])})`)];
    }),
  );
  return [...lines, json(predictions)];
}

function json(value) {
  const text = stringify(value);
  return element("pre", { tabIndex: 0 }, text.length > LONGEST_JSON ? `${text.slice(0, LONGEST_JSON)}…` : text);
}

function nodesFor(model, { inputs, items, hasLabels }, predictions, player) {
  const [first] = predictions;
  const { result, label_key, ranks_documents, compares_inputs } = model.view;
  if (ranks_documents && items) {
    return bars(items.map((label, index) => ({ label, score: predictions[index][0].score })).sort((a, b) => b.score - a.score));
  }
  if (result === "ranking" || hasLabels) {
    const rankings = Array.isArray(first[0]) ? first : predictions; // one for each mask, or for each photo
    return separated(rankings.map((ranked) => bars(ranked.map((each) => ({ label: each[label_key], score: each.score })))));
  }
  if (compares_inputs) return similarities(items, predictions);
  if (result === "spans") return Array.isArray(first) ? entities(inputs, first) : answer(inputs.context, first);
  if (result === "boxes") return boxes(items[0], first);
  if (result === "transcript") return transcript(player, first);
  if (result === "text") return [headline(first.text || "The answer is empty.")];
  return model.hooks ? [json(predictions)] : tensors(model, predictions);
}

export function resultNodes(model, request, predictions) {
  if (model.view.form !== "audio") return nodesFor(model, request, predictions);
  const player = element("audio", { controls: true, src: request.items[0].url });
  player.onerror = () => player.replaceWith(quiet("This browser cannot play the recording's format. The server could read it."));
  return [player, ...nodesFor(model, request, predictions, player)];
}
