// The list of models. A long one gets a filter, and shows those that matter most.

import { byId, count, element, say } from "./dom.js";
import { keyed, refresh } from "./refresh.js";

const MOST_WITHOUT_FILTER = 12;
const MOST_SHOWN = 30;

export const anchor = (name) => `#${encodeURIComponent(name)}`;
export const modelLink = (name) => element("a", { href: anchor(name) }, name);

function markOf({ state, error }) {
  if (state === "ready") return error ? "reload failed" : "";
  return error && state === "unloaded" ? "load failed" : state;
}

function entry(model, isChosen) {
  const mark = markOf(model);
  const className = model.error ? "problem" : model.state === "ready" ? "" : "absent";
  const link = element("a", { href: anchor(model.name), className }, mark ? `${model.name} (${mark})` : model.name);
  link.setAttribute("aria-current", isChosen);
  return keyed(model.name, link);
}

export function showList(models, chosen) {
  const filter = byId("filter");
  filter.hidden = models.length <= MOST_WITHOUT_FILTER && !filter.value;
  const sought = filter.value.trim().toLowerCase();
  const words = sought.split(/\s+/);
  const matches = models.filter((each) => words.every((word) => `${each.name} ${each.task ?? ""} ${markOf(each)}`.toLowerCase().includes(word)));
  const importance = (each) => (each === chosen || each.name.toLowerCase() === sought ? 3 : each.error ? 2 : each.state === "unloaded" ? 0 : 1);
  const shown = new Set(matches.toSorted((a, b) => importance(b) - importance(a)).slice(0, MOST_SHOWN));
  refresh("models", matches.filter((each) => shown.has(each)).map((each) => entry(each, each === chosen)));
  const states = [...Map.groupBy(models, (each) => markOf(each) || "ready")].map(([mark, group]) => `${count(group.length)} ${mark}`);
  say("listed", shown.size < models.length ? `Showing ${shown.size} of ${count(models.length)} models: ${states.join(", ")}.` : "");
}
