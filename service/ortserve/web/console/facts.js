// A model's state, what it runs on, how closely it matches the original, and what the tuner tried.

import { byId, element, number, percent, say, table } from "./dom.js";

const small = (value) => value.toExponential(1);

export function showState({ name, task, source, state, stage, error, version }) {
  say("name", name);
  say("summary", [task, source].filter(Boolean).join(" · "));
  const isServing = state === "ready";
  say("stage", stage ? `${isServing ? "Loading a new version" : "Loading"}: ${stage}.` : "", "busy");
  if (state === "gone") say("state", "The server no longer has this model.", "problem");
  else if (isServing) say("state", error ? `The old version (${version}) still serves. The new one was not loaded: ${error}` : "", "warning");
  else say("state", error ? `This model is not served: ${error}` : "", "problem");
}

export function showWarnings(warnings) {
  byId("warnings").replaceChildren(...warnings.map((text) => element("p", { className: "message warning" }, `Warning: ${text}.`)));
}

function accuracyOf(candidate) {
  const { same_label, cosine, max_score_error, inputs } = candidate?.accuracy ?? {};
  if (!inputs) return "";
  const figures = [same_label === null ? "" : `same label ${percent(same_label)}`, cosine === null ? "" : `cosine ${cosine.toFixed(4)}`];
  figures.push(max_score_error === null ? "" : `scores within ${max_score_error.toPrecision(2)}`);
  return `${figures.filter(Boolean).join(", ")} on ${inputs} inputs`;
}

const wayOf = ({ target, fast_paths, first_layers_in_fp32, second_pass }) =>
  JSON.stringify([target, fast_paths, Boolean(first_layers_in_fp32), Boolean(second_pass)]);

export function showFacts({ runs_on, verification, batching, tuning, skipped, dropped_devices, version }) {
  const { streams, threads, fast_paths, second_pass } = tuning.setup;
  const winner = tuning.candidates.find((each) => wayOf(each.setup ?? each) === wayOf(tuning.setup));
  const batches = batching.max_size === 1 ? "One row at a time" : `Up to ${batching.max_size} rows`;
  const facts = [
    ["Runs on", runs_on],
    ["Threads", `${streams === 1 ? "One batch" : `${streams} batches`} at a time, on ${threads === 1 ? "one thread" : `${threads} threads`} each`],
    ["Fast paths", fast_paths.join(", ")],
    ["Second pass", second_pass && `About ${percent(second_pass.expected_share)} of rows run again in FP32`],
    ["Failed devices", Object.values(dropped_devices).join("; ")],
    ["Skipped devices", skipped.join("; ")],
    [
      "Outputs match",
      !accuracyOf(winner) && // at a lower precision, that says more
        `${verification.reference} within ${small(verification.max_error)} on ${verification.probes} test inputs; ` +
          `the limit is ${small(verification.tolerance)}`,
    ],
    ["Answers match", verification.compared_with],
    ["Accuracy", accuracyOf(winner)],
    ["Batches", verification.note ?? batches],
    ["Version", version],
  ];
  byId("facts").replaceChildren(
    ...facts.filter(([, text]) => text).flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]),
  );

  const rows = tuning.candidates.map((each) => {
    const figures = each.setup ? [number(each.rows_per_second), `${each.memory_mb} MB`, each.accuracy ? "" : small(each.max_error)] : ["", "", ""];
    return [each.title, ...figures, [each.verdict, each.rejected ? "" : accuracyOf(each)].filter(Boolean).join("; ")];
  });
  const titles = ["Candidate", "Rows/s", "Memory", "Difference", "Verdict"];
  byId("tuner").replaceChildren(table(titles, rows, tuning.candidates.indexOf(winner)));
}
