// Live figures, from the differences between readings of /metrics.

import { byId, element, number, sparkline } from "./dom.js";

const POINTS = 60;
const SMOOTHED_READINGS = 3;
const SAMPLE = /^ortserve_(\w+)\{model="((?:[^"\\]|\\.)*)"(?:,status="(\d+)")?(?:,version="([^"]*)")?\} (\S+)$/gm;
const readings = [];

// Each is given a metric's rise over the last few readings, its latest value, and the seconds between.
const FIGURES = {
  "Answers/s": (rise, _, seconds) => rise("answers") / seconds,
  "Latency, ms": (rise) => (1000 * rise("request_seconds_sum")) / rise("request_seconds_count"),
  "Batch size": (rise) => rise("batch_size_sum") / rise("batch_size_count"),
  "Queued rows": (_, latest) => latest("queue_depth"),
};
const errorsPerSecond = (rise, _, seconds) => rise("errors") / seconds;

const key = (metric, model, version = null) => JSON.stringify([metric, model, version]);
const shown = (figure) => (Number.isFinite(figure) ? number(figure) : "–");

/** Keeps each metric for each version, and its sum for each model. */
export function record(metrics) {
  const values = new Map();
  for (const [, name, escaped, status, version, value] of metrics.matchAll(SAMPLE)) {
    const model = escaped.replace(/\\(.)/g, (_, mark) => (mark === "n" ? "\n" : mark));
    const metric = status ? (status === "200" ? "answers" : "errors") : name;
    for (const each of new Set([key(metric, model), key(metric, model, version)])) {
      values.set(each, (values.get(each) ?? 0) + Number(value));
    }
  }
  readings.push({ seconds: performance.now() / 1000, values });
  readings.splice(0, readings.length - POINTS - 1);
}

function seriesOf(figure, model, version) {
  return readings.slice(1).map((now, index) => {
    const before = readings[Math.max(index + 1 - SMOOTHED_READINGS, 0)];
    const value = (metric, reading = now) => reading.values.get(key(metric, model, version)) ?? 0;
    const rise = (metric) => Math.max(value(metric) - value(metric, before), 0); // a restart resets the counters
    return figure(rise, value, now.seconds - before.seconds);
  });
}

/** One version's answers a second, latency, and errors a second. */
export function liveFiguresOf(model, version) {
  const figures = [FIGURES["Answers/s"], FIGURES["Latency, ms"], errorsPerSecond];
  return figures.map((figure) => shown(seriesOf(figure, model, version).at(-1)));
}

export function showLive(model) {
  const tiles = Object.entries(FIGURES).map(([title, figure]) => {
    const series = seriesOf(figure, model);
    const latest = shown(series.at(-1));
    const line = sparkline(series.map((each) => (Number.isFinite(each) ? each : 0)), POINTS);
    return element("div", {}, element("span", { className: "quiet" }, title), element("strong", {}, latest), line);
  });
  byId("live").replaceChildren(...tiles);
}
