// The last minute's readings of /metrics.

export const POINTS = 60;
const SMOOTHED_READINGS = 5;
const LONGEST_GAP_S = 15; // after which a difference would say little about now
const SAMPLE = /^ortserve_(requests_total|(?:answer_seconds|batch_size)_(?:sum|count)|queue_depth|caller_(?:inputs|tokens)_total)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
const STARTED = /^ortserve_process_start_time_seconds (\S+)$/m;
const OUTCOMES = { 200: "answered", 401: "locked", 404: "unknown", 429: "overloaded", 499: "abandoned" };
let readings = [];

const outcomeOf = (status) => OUTCOMES[status] ?? (status < 500 ? "invalid" : "failed");
const key = (metric, { model, version, caller }) => JSON.stringify([metric, model, version, caller]);
const unescaped = (text) => text.replace(/\\(.)/g, (_, mark) => (mark === "n" ? "\n" : mark));

/** Keeps each metric's sum for the server, and for each model, version and caller. */
export function record(metrics) {
  const values = new Map();
  const callers = new Map(); // with the models that each has used
  for (const [, name, labels, value] of metrics.matchAll(SAMPLE)) {
    const { model, version, status, caller } = Object.fromEntries([...labels.matchAll(LABEL)].map(([, label, text]) => [label, unescaped(text)]));
    const isPrediction = model !== "" || Number(status) > 200; // a success without a model, such as a preview, is no prediction
    if (!Number(value) || !isPrediction) continue;
    if (caller !== undefined) callers.set(caller, (callers.get(caller) ?? new Set()).add(model));
    const scopes = caller === undefined ? [{}, { model }, { model, version }] : [{ caller }, { caller, model }];
    for (const metric of status ? [outcomeOf(status), "requests"] : [name]) {
      for (const each of new Set(scopes.map((scope) => key(metric, scope)))) values.set(each, (values.get(each) ?? 0) + Number(value));
    }
  }
  const reading = { seconds: performance.now() / 1000, started: STARTED.exec(metrics)?.[1], values, callers };
  const last = readings.at(-1);
  // The counters of a server that has restarted, or of another replica, cannot be compared with the last ones.
  const follows = last && last.started === reading.started && reading.seconds - last.seconds < LONGEST_GAP_S;
  readings = [...(follows ? readings.slice(-POINTS) : []), reading];
}

/** For when the readings are no longer current. */
export const forgetReadings = () => (readings = []);

export const callers = () => readings.at(-1)?.callers ?? new Map();

/** A `scope` may have a `model`, its `version`, and a `caller`. The model "" stands for requests that reached none. */
export const valueOf = (metric, scope, reading = readings.at(-1)) => reading?.values.get(key(metric, scope)) ?? 0;

/** `figure` is given a metric's rise over the last few readings, its latest value, and the seconds between. */
export function seriesOf(figure, scope) {
  return readings.slice(1).map((now, index) => {
    const before = readings[Math.max(index + 1 - SMOOTHED_READINGS, 0)];
    const rise = (metric, within = scope) => Math.max(valueOf(metric, within, now) - valueOf(metric, within, before), 0);
    return figure(rise, (metric) => valueOf(metric, scope, now), now.seconds - before.seconds);
  });
}
