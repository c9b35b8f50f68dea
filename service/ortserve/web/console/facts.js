// A model's state, what it runs on, how closely it matches the original, and what the tuner tried.

import { byId, bytes, element, message, number, percent, say, table } from "./dom.js";
import { modelLink } from "./list.js";
import { keyed, refresh } from "./refresh.js";

const small = (value) => value.toExponential(1);

export function showState({ name, task, source, state, stage, error, version, warnings = [] }) {
  say("name", name);
  say("summary", [task, source].filter(Boolean).join(" · "));
  const isServing = state === "ready";
  say("stage", stage ? `${isServing ? "Loading a new version" : "Loading"}: ${stage}.` : "", "busy");
  if (state === "gone") say("state", "The server no longer has this model.", "problem");
  else if (isServing) say("state", error ? `The old version (${version}) still serves. The new one was not loaded: ${error}` : "", "warning");
  else say("state", error ? `This model is not served: ${error}` : "", "problem");
  refresh("warnings", warnings.map((text) => keyed(text, message(`Warning: ${text}.`, "warning"))));
}

/** Offers the model's versions, and returns the one that is chosen. */
export function versionToShow({ name, version, versions }) {
  const choice = byId("facts-version");
  const names = Object.keys(versions);
  const wanted = choice.dataset.model === name && names.includes(choice.value) ? choice.value : version;
  refresh("facts-version", names.map((each) => keyed(each, element("option", { value: each }, each))));
  if (choice.value !== wanted) choice.value = wanted;
  choice.dataset.model = name;
  choice.hidden = names.length < 2;
  return wanted;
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

const winnerOf = (tuning) => tuning.candidates.find((each) => wayOf(each.setup ?? each) === wayOf(tuning.setup));

function graphFacts({ verification, batching, tuning, skipped, dropped_devices }) {
  const { streams, threads, fast_paths, second_pass } = tuning.setup;
  const accuracy = accuracyOf(winnerOf(tuning));
  const batches = batching.max_size === 1 ? "One row at a time" : `Up to ${batching.max_size} rows`;
  return [
    ["Threads", `${streams === 1 ? "One batch" : `${streams} batches`} at a time, on ${threads === 1 ? "one thread" : `${threads} threads`} each`],
    ["Fast paths", fast_paths.join(", ")],
    ["Second pass", second_pass && `About ${percent(second_pass.expected_share)} of rows run again in FP32`],
    ["Failed devices", Object.values(dropped_devices).join("; ")],
    ["Skipped devices", skipped.join("; ")],
    [
      "Outputs match",
      !accuracy && // at a lower precision, the accuracy says more than this error
        `${verification.reference} within ${small(verification.max_error)} on ${verification.probes} test inputs; ` +
          `the limit is ${small(verification.tolerance)}`,
    ],
    ["Answers match", verification.compared_with],
    ["Accuracy", accuracy],
    ["Batches", verification.note ?? batches],
  ];
}

function factsOf(status) {
  const { runs_on, uses, tuning, memory_bytes = {}, load, version } = status;
  return [
    ["Runs on", runs_on],
    ["Uses", uses.length && element("span", {}, ...uses.flatMap((name, index) => [index ? ", " : null, modelLink(name)]))],
    ...(tuning ? graphFacts(status) : []),
    ["Memory", Object.entries(memory_bytes).filter(([, size]) => size).map(([device, size]) => `${bytes(size)} on ${device}`).join(", ")],
    ["Loaded", load === "on-demand" && "On demand"],
    ["Version", version],
  ].filter(([, content]) => content);
}

function tunerTable(tuning) {
  const rows = tuning.candidates.map((each) => {
    const figures = each.setup ? [number(each.rows_per_second), `${each.memory_mb} MB`, each.accuracy ? "" : small(each.max_error)] : ["", "", ""];
    return [each.title, ...figures, [each.verdict, each.rejected ? "" : accuracyOf(each)].filter(Boolean).join("; ")];
  });
  return table(["Candidate", "Rows/s", "Memory", "Difference", "Verdict"], rows, tuning.candidates.indexOf(winnerOf(tuning)));
}

/** `status` is that of one version, or null until it has arrived. A chain has no graph, and so no tuning. */
export function showFacts(status) {
  const facts = status?.state === "ready" ? factsOf(status) : [];
  refresh("facts", facts.flatMap(([term, content]) => [keyed(term, element("dt", {}, term)), keyed(term, element("dd", {}, content))]));
  byId("tuner-part").hidden = !status?.tuning;
  refresh("tuner", status?.tuning ? [tunerTable(status.tuning)] : []);
}
