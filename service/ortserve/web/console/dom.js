// Strings only ever enter the page as text nodes: models' labels and users' inputs may look like markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null));
  return node;
}

export function say(id, text) {
  const node = byId(id);
  node.hidden = !text;
  if (node.textContent !== text) node.textContent = text;
}

/** `rows` are lists of cells. The one at `marked` is highlighted. */
export function table(titles, rows, marked = -1) {
  const row = (tag, cells, className = "") => element("tr", { className }, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", titles), ...rows.map((cells, index) => row("td", cells, index === marked ? "winner" : "")));
}

export const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
export const percent = (share) => `${(share * 100).toFixed(1)}%`;

/** A line through `values`, from 0 or the lowest to the highest, with room for `slots` of them. */
export function sparkline(values, slots = values.length) {
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const low = values.reduce((a, b) => Math.min(a, b), 0);
  const range = values.reduce((a, b) => Math.max(a, b), 0) - low || 1;
  const points = values.map((value, index) => `${slots - values.length + index},${1 - (value - low) / range}`);
  line.setAttribute("points", points.join(" "));
  svg.setAttribute("viewBox", `0 0 ${Math.max(slots - 1, 1)} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  svg.append(line);
  return svg;
}
