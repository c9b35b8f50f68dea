// Live figures, from the differences between readings of /metrics.

import { byId, element, number, percent, say, sparkline } from "./dom.js";

const POINTS = 60;
const SMOOTHED_READINGS = 5;
const LONGEST_GAP_S = 10; // after which a difference would say little about now
const SAMPLE = /^ortserve_(\w+)\{model="((?:[^"\\]|\\.)*)"(?:,status="(\d+)")?(?:,version="([^"]*)")?\} (\S+)$/gm;
const STARTED = /^ortserve_process_start_time_seconds (\S+)$/m;
const CAUSES = {
  overloaded: "refused because the server was overloaded (429)",
  invalid: "refused as invalid (4xx)",
  abandoned: "given up by the client",
  failed: "failed or timed out (5xx)",
};
let readings = [];

const outcomeOf = (status) => ({ 200: "answered", 429: "overloaded", 499: "abandoned" })[status] ?? (status < 500 ? "invalid" : "failed");
const key = (metric, model, version = null) => JSON.stringify([metric, model, version]);
const shown = (figure, format = number) => (Number.isFinite(figure) ? format(figure) : "–");

// Each is given a metric's rise over the last few readings, its latest value, and the seconds between.
const answers = (rise, _, seconds) => rise("answered") / seconds;
const latency = (rise) => (1000 * rise("answer_seconds_sum")) / rise("answer_seconds_count");
const unanswered = (rise) => 1 - rise("answered") / rise("requests");
const TILES = [
  ["Answers/s", answers],
  ["Answer time, ms", latency],
  ["Refused or failed", unanswered, percent],
  ["Batch size", (rise) => rise("batch_size_sum") / rise("batch_size_count")],
  ["Queued rows", (_, latest) => latest("queue_depth")],
];

/** Keeps each metric for each version, and its sum for each model. */
export function record(metrics) {
  const values = new Map();
  for (const [, name, escaped, status, version, value] of metrics.matchAll(SAMPLE)) {
    const model = escaped.replace(/\\(.)/g, (_, mark) => (mark === "n" ? "\n" : mark));
    for (const metric of status ? [outcomeOf(status), "requests"] : [name]) {
      for (const each of new Set([key(metric, model), key(metric, model, version)])) {
        values.set(each, (values.get(each) ?? 0) + Number(value));
      }
    }
  }
  const [reading, last] = [{ seconds: performance.now() / 1000, started: STARTED.exec(metrics)?.[1], values }, readings.at(-1)];
  // The counters of a server that has restarted, or of another replica, cannot be compared with the last ones.
  const follows = last && last.started === reading.started && reading.seconds - last.seconds < LONGEST_GAP_S;
  readings = [...(follows ? readings.slice(-POINTS) : []), reading];
}

/** For when the readings are no longer current. */
export const forgetReadings = () => (readings = []);

function seriesOf(figure, model, version) {
  return readings.slice(1).map((now, index) => {
    const before = readings[Math.max(index + 1 - SMOOTHED_READINGS, 0)];
    const value = (metric, reading = now) => reading.values.get(key(metric, model, version)) ?? 0;
    return figure((metric) => Math.max(value(metric) - value(metric, before), 0), value, now.seconds - before.seconds);
  });
}

/** One version's answers a second, their time, and the share of its requests that got none. */
export const liveFiguresOf = (model, version) =>
  TILES.slice(0, 3).map(([, figure, format]) => shown(seriesOf(figure, model, version).at(-1), format));

export function showLive(model) {
  const tiles = TILES.map(([title, figure, format]) => {
    const series = seriesOf(figure, model);
    const latest = element("strong", {}, shown(series.at(-1), format));
    return element("div", {}, element("span", { className: "quiet" }, title), latest, sparkline(series, POINTS));
  });
  byId("live").replaceChildren(...tiles);
  const causes = Object.entries(CAUSES).flatMap(([outcome, words]) => {
    const share = seriesOf((rise) => rise(outcome) / rise("requests"), model).at(-1);
    return share > 0 ? [`${percent(share)} ${words}`] : [];
  });
  say("causes", causes.length ? `Of recent requests: ${causes.join("; ")}.` : "", "warning");
}
