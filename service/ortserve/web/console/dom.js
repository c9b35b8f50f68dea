// Strings only ever enter the page as text nodes: models' labels and users' inputs may look like markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null));
  return node;
}

export const quiet = (text) => element("p", { className: "quiet" }, text);
export const headline = (text) => element("p", { className: "headline", dir: "auto" }, text);
export const message = (text, tone) => element("p", { className: `message ${tone}` }, text);

/** Hides the element if there is no text. `tone` is "busy", "warning" or "problem". */
export function say(id, text, tone) {
  const node = byId(id);
  node.hidden = !text;
  if (tone) node.className = `message ${tone}`;
  if (node.textContent !== text) node.textContent = text;
}

/** `rows` are lists of cells. The one at `marked` is highlighted. Each cell has its title too, for narrow screens. */
export function table(titles, rows, marked = -1) {
  const cell = (content, column) => {
    const node = element("td", {}, content === "" ? null : content);
    node.dataset.title = titles[column];
    return node;
  };
  const head = element("tr", {}, ...titles.map((title) => element("th", {}, title)));
  return element("table", {}, head, ...rows.map((cells, index) => element("tr", { className: index === marked ? "winner" : "" }, ...cells.map(cell))));
}

export const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
export const count = (value) => value.toLocaleString("en");
export const figure = (value, format = number) => (Number.isFinite(value) ? format(value) : "–");
export const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(share * 100).toFixed(1)}%`);
export const bytes = (size) => (size < 2 ** 30 ? `${number(size / 2 ** 20)} MB` : `${number(size / 2 ** 30)} GB`);

/** A line through `values`, from 0 or the lowest to the highest, with room for `slots` of them. It has a gap at NaN. */
export function sparkline(values, slots = values.length) {
  const [svg, line] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const known = values.filter(Number.isFinite);
  const low = known.reduce((a, b) => Math.min(a, b), 0);
  const range = known.reduce((a, b) => Math.max(a, b), 0) - low || 1;
  const step = (value, index) =>
    `${Number.isFinite(values[index - 1]) ? "L" : "M"}${slots - values.length + index},${1 - (value - low) / range}`;
  line.setAttribute("d", values.map((value, index) => (Number.isFinite(value) ? step(value, index) : "")).join(""));
  svg.setAttribute("viewBox", `0 0 ${Math.max(slots - 1, 1)} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  svg.append(line);
  return svg;
}
