// A prediction, in the view that its task names.

import { element, number, percent, sparkline } from "./dom.js";

const LONGEST_JSON = 20_000;

function bars(ranked) {
  const areShares = ranked.every(({ score }) => score >= 0 && score <= 1); // a regression's are not
  return ranked.map(({ label, score }) => {
    const fill = element("div", { className: "fill" });
    fill.style.width = areShares ? percent(score) : 0;
    const cells = [element("span", {}, label), element("div", { className: "track" }, fill)];
    return element("div", { className: "bar" }, ...cells, element("span", {}, areShares ? percent(score) : number(score)));
  });
}

function highlighted(text, spans) {
  const characters = [...text]; // the server's offsets count code points, where JavaScript's count UTF-16 units
  const piece = (start, end) => characters.slice(start, end).join("");
  const line = element("p", { className: "marked", dir: "auto" });
  let done = 0;
  for (const { start, end, label, score } of spans) {
    const note = element("small", {}, `${label ?? ""} ${percent(score)}`.trim());
    line.append(piece(done, start), element("mark", {}, element("span", {}, piece(start, end)), note));
    done = end;
  }
  line.append(piece(done));
  return spans.length ? [line] : [line, element("p", { className: "quiet" }, "Nothing was found.")];
}

function json(value) {
  const text = JSON.stringify(value).replace(/("(?:[^"\\]|\\.)*")|[,:]/g, (match, string) => string ?? `${match} `);
  return element("pre", { tabIndex: 0 }, text.length > LONGEST_JSON ? `${text.slice(0, LONGEST_JSON)}…` : text);
}

export function resultNodes(model, inputs, predictions) {
  const [first] = predictions;
  const { result, label_key } = model.view;
  switch (result) {
    case "ranking": // or several of them, one for each place in the input
      return (Array.isArray(first[0]) ? first : [first]).flatMap((ranked, index) => [
        ...(index ? [element("hr", {})] : []),
        ...bars(ranked.map((each) => ({ label: each[label_key], score: each.score }))),
      ]);
    case "spans": // of the input, or of its last field
      return highlighted(typeof inputs === "string" ? inputs : Object.values(inputs).at(-1), [first].flat());
    case "vector":
      return [element("p", {}, `${first.length} dimensions`), sparkline(first), json(first)];
    default:
      return [json(predictions)];
  }
}
