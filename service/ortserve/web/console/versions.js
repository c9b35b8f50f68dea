// A model's versions: the traffic that each gets, and how a shadow's answers compare.

import { count, figure, message, number, percent, say, table } from "./dom.js";
import { REQUEST_TITLES, requestFigures } from "./live.js";
import { keyed, refresh } from "./refresh.js";

const COMPARISON_TITLES = ["Shadow", "State", "Agreement", "Inputs", "Errors", "Skipped requests", "Cosine", "Median latency"];
const ROLLOUTS = {
  shadowing: "An edit is running as a shadow",
  passed: "The latest edit passed its rollout",
  stopped: "The latest edit's rollout was stopped",
};

const latency = (milliseconds) => (milliseconds ? `${number(milliseconds.p50)} ms` : "–");

export const hasVersions = (model) => Object.keys(model.versions).length > 1 || Boolean(model.rollout);

/** The server keeps a comparison after its shadow has ended. */
const isRunning = ({ versions, rollout }, name) => versions[name]?.shadow > 0 || (rollout?.state === "shadowing" && name in rollout.versions);

export function showVersions(model, current) {
  const { rollout } = model;
  const needs = rollout && `The bar is ${percent(rollout.needs.agreement)} agreement on ${count(rollout.needs.inputs)} inputs.`;
  say("rollout", rollout ? `${ROLLOUTS[rollout.state]}. ${needs}` : "", rollout?.state === "stopped" ? "warning" : "busy");

  const served = Object.entries(model.versions).map(([name, version]) => [
    name,
    version.runs_on,
    percent(version.traffic) + (version.shadow ? `, and shadows ${percent(version.shadow)}` : ""),
    ...requestFigures({ model: model.name, version: name }),
  ]);
  refresh("served-versions", [table(["Version", "Runs on", "Traffic", ...REQUEST_TITLES], served)]);

  const comparisons = Object.entries({ ...rollout?.versions, ...current });
  const compared = comparisons.map(([name, each]) => [
    `${name} against ${each.against.join(", ")}`,
    isRunning(model, name) ? "Running" : "Ended",
    figure(each.agreement, percent),
    count(each.compared),
    count(each.errors) + (each.last_error ? `, last ${each.last_error}` : ""),
    count(each.skipped),
    figure(each.cosine, (cosine) => cosine.toFixed(4)),
    `${latency(each.latency_ms)} against ${latency(each.served_latency_ms)}`,
  ]);
  refresh("comparisons", compared.length ? [table(COMPARISON_TITLES, compared)] : []);

  const changes = [...Object.entries(model.versions), ...comparisons].flatMap(([name, each]) => each.changes.map((change) => `In ${name}, ${change}.`));
  refresh("changes", [...new Set(changes)].map((text) => keyed(text, message(text, "warning"))));
}
