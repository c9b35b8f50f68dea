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

/** Over the photo, which the browser turns upright as the server does. */
function boxes(photoUrl, objects) {
  const photo = element("img", { alt: "The photo, with a box around each object", src: photoUrl });
  const frame = element("div", { className: "boxes" }, photo);
  photo.onerror = () => frame.remove(); // most browsers cannot show HEIC
  photo.onload = () => {
    const [across, down] = [photo.naturalWidth, photo.naturalHeight].map((size) => (pixels) => percent(pixels / size));
    for (const { label, box: { xmin, ymin, xmax, ymax } } of objects) {
      const outline = frame.appendChild(element("div", {}, element("small", {}, label)));
      Object.assign(outline.style, { left: across(xmin), top: down(ymin), width: across(xmax - xmin), height: down(ymax - ymin) });
    }
  };
  return [frame, ...(objects.length ? bars(objects) : [element("p", { className: "quiet" }, "Nothing was found.")])];
}

function json(value) {
  const text = JSON.stringify(value).replace(/("(?:[^"\\]|\\.)*")|[,:]/g, (match, string) => string ?? `${match} `);
  return element("pre", { tabIndex: 0 }, text.length > LONGEST_JSON ? `${text.slice(0, LONGEST_JSON)}…` : text);
}

export function resultNodes(model, inputs, predictions) {
  const [first] = predictions;
  const { result, label_key, takes_labels } = model.view;
  switch (takes_labels && typeof first[0] === "object" ? "ranking" : result) {
    case "ranking": // or several of them, one for each place in the input
      return (Array.isArray(first[0]) ? first : [first]).flatMap((ranked, index) => [
        ...(index ? [element("hr", {})] : []),
        ...bars(ranked.map((each) => ({ label: each[label_key], score: each.score }))),
      ]);
    case "spans": // of the input, or of its last field
      return highlighted(typeof inputs === "string" ? inputs : Object.values(inputs).at(-1), [first].flat());
    case "boxes":
      return boxes(inputs, first);
    case "transcript":
      return [element("p", first.text ? { dir: "auto" } : { className: "quiet" }, first.text || "Nothing was heard.")];
    case "vector":
      return [element("p", {}, `${first.length} dimensions`), sparkline(first), json(first)];
    default:
      return [json(predictions)];
  }
}
