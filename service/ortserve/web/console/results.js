// Predictions, in the view that their task names.

import { rankedBars, scoreBars } from "./bars.js";
import { count, element, headline, number, percent, quiet, table } from "./dom.js";
import { filesIn } from "./files.js";
import { modelLink } from "./list.js";
import { boxes, masks, thumbnails } from "./photos.js";
import { jsonBlock, ownFormat, tensors } from "./raw.js";
import { playerOf, transcript } from "./recordings.js";
import { similarities } from "./vectors.js";

const AROUND_ANSWER = 120; // characters of the context, on each side
const MOST_LISTED = 30;

const separated = (groups) => groups.flatMap((nodes, index) => (index ? [element("hr", {}), ...nodes] : nodes));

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
  const listed = [...new Set(found.map(({ word, label }) => `${word} (${label})`))];
  const more = listed.length > MOST_LISTED ? ` and ${count(listed.length - MOST_LISTED)} more` : "";
  const summary = text.length > 4 * AROUND_ANSWER && found.length ? [headline(listed.slice(0, MOST_LISTED).join(", ") + more)] : [];
  return [...summary, ...(found.length ? [] : [headline("Nothing was found.")]), highlighted([...text], found)];
}

function answer(context, found) {
  const characters = [...context];
  const first = found.start > AROUND_ANSWER ? Math.min(characters.indexOf(" ", found.start - AROUND_ANSWER) + 1 || found.start, found.start) : 0;
  const space = characters.indexOf(" ", found.end + AROUND_ANSWER);
  return [headline(found.answer), highlighted(characters, [found], first, space < 0 ? found.end + AROUND_ANSWER : space)];
}

function nodesFor(model, { inputs, items, query }, predictions, player) {
  const [first] = predictions;
  const { result, label_key, ranks_documents, compares_inputs } = model.view;
  if (ranks_documents) return rankedBars(items.map((label, index) => ({ label, score: predictions[index][0].score })));
  if (result === "ranking" || query?.candidate_labels) {
    const rankings = Array.isArray(first[0]) ? first : predictions; // one for each mask, or for each photo
    return separated(rankings.map((ranked) => scoreBars(ranked.map((each) => ({ label: each[label_key], score: each.score })))));
  }
  if (compares_inputs) return similarities(items, predictions);
  if (result === "spans" && typeof inputs === "string") return entities(inputs, first);
  if (result === "spans") return separated([first].flat().map((each) => answer(inputs.context, each)));
  if (result === "transcript") return transcript(player, first);
  if (result === "text") return [headline(first.text || "The answer is empty.")];
  return model.hooks || !model.outputs ? ownFormat(predictions) : tensors(model, predictions);
}

/** A view knows the usual form of its task's predictions, which a parameter may change. */
function viewOrJson(model, request, predictions, player) {
  try {
    return nodesFor(model, request, predictions, player);
  } catch (error) {
    if (!request.hasOwnParameters) throw error;
    return [jsonBlock(predictions)];
  }
}

export async function resultNodes(model, request, predictions) {
  const { form, result } = model.view;
  const files = filesIn(request);
  if (result === "boxes" || result === "masks") return { boxes, masks }[result](files[0], predictions[0]);
  if (form === "audio") {
    const { player, nodes } = playerOf(request.items[0]);
    return [...nodes, ...viewOrJson(model, request, predictions, player)];
  }
  const photos = files.filter((file) => form !== "json" || file.type.startsWith("image/"));
  return [...(photos.length ? [thumbnails(photos)] : []), ...viewOrJson(model, request, predictions)];
}

/** The models that a chain called. */
export function stepNodes(steps) {
  if (!steps.length) return [quiet("The chain called no model.")];
  const rows = steps.map(({ model, version, calls, inputs, seconds }) => [modelLink(model), version, count(calls), count(inputs), `${number(1000 * seconds)} ms`]);
  return [element("h3", {}, "Steps"), element("div", { className: "stacks steps" }, table(["Model", "Version", "Calls", "Inputs", "Time"], rows))];
}
