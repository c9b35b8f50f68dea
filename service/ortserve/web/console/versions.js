// A model's versions: the traffic that each gets, and how a shadow's answers compare.

import { byId, element, number, percent, table } from "./dom.js";
import { liveFiguresOf } from "./live.js";
import { askJson, modelPath } from "./server.js";

const latency = (milliseconds) => (milliseconds ? `${number(milliseconds.p50)} ms` : "–");

export const hasVersions = (model) => Object.keys(model.versions).length > 1 || Boolean(model.rollout);

/** `chosenName` says which model is on the page by the time that the comparison arrives. */
export async function showVersions(model, chosenName) {
  const comparisons = await askJson(`${modelPath("models", model.name)}/comparison`).catch(() => ({}));
  if (chosenName() !== model.name) return;
  const served = Object.entries(model.versions).map(([name, version]) => [
    name,
    version.runs_on,
    percent(version.traffic) + (version.shadow ? `, and shadows ${percent(version.shadow)}` : ""),
    ...liveFiguresOf(model.name, name),
  ]);
  const columns = ["Version", "Runs on", "Traffic", "Answers/s", "Answer time, ms", "Refused or failed"];
  byId("served-versions").replaceChildren(table(columns, served));

  const compared = Object.entries(comparisons).map(([name, each]) => [
    `${name} against ${each.against.join(", ")}`,
    each.agreement === null ? "–" : percent(each.agreement),
    each.compared.toLocaleString("en"),
    each.errors.toLocaleString("en"),
    `${latency(each.latency_ms)} against ${latency(each.served_latency_ms)}`,
  ]);
  const titles = ["Shadow", "Agreement", "Inputs", "Errors", "Median latency"];
  byId("comparisons").replaceChildren(...(compared.length ? [table(titles, compared)] : []));

  const changes = [...Object.entries(model.versions), ...Object.entries(comparisons)].flatMap(([name, each]) =>
    each.changes.map((change) => `In ${name}, ${change}.`),
  );
  byId("changes").replaceChildren(...[...new Set(changes)].map((text) => element("p", { className: "message warning" }, text)));
}
