// What a model runs on, how closely it matches the original, and what the tuner tried.

import { byId, element, number, percent, table } from "./dom.js";

export const device = ({ provider, backend, precision }) => `${provider} ${backend} ${precision}`;
const small = (value) => value.toExponential(1);

function way({ target, fast_paths, first_layers_in_fp32, second_pass }) {
  const extras = [...fast_paths, first_layers_in_fp32 && "FP32 first layers", second_pass && "a second pass"].filter(Boolean);
  return device(target) + (extras.length ? ` with ${extras.join(", ")}` : "");
}

function accuracyOf(candidate) {
  const { same_label, cosine, max_score_error, inputs } = candidate.accuracy ?? {};
  if (!inputs) return "";
  const figures = [same_label === null ? "" : `same label ${percent(same_label)}`, cosine === null ? "" : `cosine ${cosine.toFixed(4)}`];
  figures.push(max_score_error === null ? "" : `scores within ${max_score_error.toPrecision(2)}`);
  return `${figures.filter(Boolean).join(", ")} on ${inputs} inputs`;
}

export function showFacts({ execution, verification, batching, tuning, skipped, dropped_devices, version }) {
  const { streams, threads, fast_paths, second_pass } = tuning.setup;
  const winner = tuning.candidates.find((each) => way(each.setup ?? each) === way(tuning.setup));
  const batches = batching.max_size === 1 ? "one row at a time" : `up to ${batching.max_size} rows`;
  const facts = [
    ["Runs on", `${device(execution)}; streams × threads: ${streams} × ${threads}`],
    ["Fast paths", fast_paths.join(", ")],
    ["Second pass", second_pass && `about ${percent(second_pass.expected_share)} of rows run again in fp32`],
    ["Dropped", Object.values(dropped_devices).join("; ")],
    ["Skipped", skipped.join("; ")],
    [
      "Matches",
      `${verification.reference} within ${small(verification.max_error)} on ${verification.probes} probes; ` +
        `the limit is ${small(verification.tolerance)}`,
    ],
    ["Answers like", verification.compared_with],
    ["Accuracy", accuracyOf(winner)],
    ["Batches", verification.note ?? batches],
    ["Version", version],
  ];
  byId("facts").replaceChildren(
    ...facts.filter(([, text]) => text).flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]),
  );

  const rows = tuning.candidates.map((each) => {
    const figures = each.setup ? [number(each.rows_per_second), `${each.memory_mb} MB`, small(each.max_error)] : ["", "", ""];
    const verdict = [each.verdict, each.rejected ? "" : accuracyOf(each)].filter(Boolean).join("; ");
    return [way(each.setup ?? each), ...figures, verdict];
  });
  byId("tuner").replaceChildren(table(["Candidate", "Rows/s", "Memory", "Error", "Verdict"], rows, tuning.candidates.indexOf(winner)));
}
