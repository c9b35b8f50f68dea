// Live figures, from the differences between readings of /metrics.

import { byId, element, number, sparkline } from "./dom.js";

const POINTS = 60;
const SMOOTHED_READINGS = 3;
const SAMPLE = /^ortserve_(\w+)\{model="((?:[^"\\]|\\.)*)"(,status="200")?\} (\S+)$/gm;
const readings = [];

// Each is given a metric's rise over the last few readings, its latest value, and the seconds between.
const FIGURES = {
  "Answers/s": (rise, _, seconds) => rise("requests_total") / seconds,
  "Latency, ms": (rise) => (1000 * rise("request_seconds_sum")) / rise("request_seconds_count"),
  "Batch size": (rise) => rise("batch_size_sum") / rise("batch_size_count"),
  "Queued rows": (_, latest) => latest("queue_depth"),
};

export function record(metrics) {
  const values = new Map();
  for (const [, metric, escaped, , value] of metrics.matchAll(SAMPLE)) {
    values.set(`${metric} ${escaped.replace(/\\(.)/g, (_, mark) => (mark === "n" ? "\n" : mark))}`, Number(value));
  }
  readings.push({ seconds: performance.now() / 1000, values });
  readings.splice(0, readings.length - POINTS - 1);
}

export function showLive(model) {
  const tiles = Object.entries(FIGURES).map(([title, figure]) => {
    const series = readings.slice(1).map((now, index) => {
      const before = readings[Math.max(index + 1 - SMOOTHED_READINGS, 0)];
      const value = (metric, reading = now) => reading.values.get(`${metric} ${model}`) ?? 0;
      const rise = (metric) => Math.max(value(metric) - value(metric, before), 0); // a restart resets the counters
      return figure(rise, value, now.seconds - before.seconds);
    });
    const latest = Number.isFinite(series.at(-1)) ? number(series.at(-1)) : "–";
    const line = sparkline(series.map((each) => (Number.isFinite(each) ? each : 0)), POINTS);
    return element("div", {}, element("span", { className: "quiet" }, title), element("strong", {}, latest), line);
  });
  byId("live").replaceChildren(...tiles);
}
