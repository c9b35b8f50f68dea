// The whole server: its models' memory, what each caller has used, and the warnings in its log.

import { bar } from "./bars.js";
import { byId, bytes, count, element, figure, quiet, say, table } from "./dom.js";
import { showServerLive } from "./live.js";
import { callers, seriesOf, valueOf } from "./metrics.js";
import { keyed, refresh } from "./refresh.js";

const MOST_NAMED = 3;

/** `amounts` are pairs of a name and a number. */
function largest(amounts, format) {
  const named = amounts.toSorted((a, b) => b[1] - a[1]).slice(0, MOST_NAMED).map(([name, amount]) => `${name} (${format(amount)})`);
  return named.join(", ") + (amounts.length > MOST_NAMED ? ` and ${count(amounts.length - MOST_NAMED)} more` : "");
}

function memoryNodes(memory, models) {
  return Object.entries(memory).flatMap(([device, { used_bytes, limit_bytes }]) => {
    const holders = models.filter((each) => each.memory_bytes?.[device]).map((each) => [each.name, each.memory_bytes[device]]);
    const text = limit_bytes ? `${bytes(used_bytes)} of ${bytes(limit_bytes)}` : bytes(used_bytes);
    return [bar({ label: device, share: limit_bytes ? used_bytes / limit_bytes : 0, text }), quiet(largest(holders, bytes))];
  });
}

function usageRow([caller, models]) {
  const rate = seriesOf((rise, _, seconds) => rise("caller_inputs_total") / seconds, { caller }).at(-1);
  const byModel = [...models].map((model) => [model, valueOf("caller_inputs_total", { caller, model })]);
  const totals = ["caller_inputs_total", "caller_tokens_total"].map((metric) => count(valueOf(metric, { caller })));
  return [caller, ...totals, figure(rate), largest(byModel, count)];
}

function warning({ message, last_seen }) {
  const time = element("span", { className: "quiet" }, ` Last seen ${new Date(last_seen).toLocaleString()}`);
  return keyed(message, element("p", { className: "message warning" }, message, time));
}

export function showOverview({ models, memory = {}, warnings }) {
  showServerLive();
  byId("memory-part").hidden = !Object.keys(memory).length;
  refresh("memory", memoryNodes(memory, models));
  const usage = [...callers()].sort(([a], [b]) => a.localeCompare(b)).map(usageRow);
  byId("usage-part").hidden = !usage.length;
  refresh("usage", [table(["Caller", "Inputs", "Tokens", "Inputs/s", "Inputs by model"], usage)]);
  byId("log-part").hidden = !warnings.length;
  say("log-title", `${warnings.length === 1 ? "One warning" : `${warnings.length} warnings`} in the log`);
  refresh("log", warnings.map(warning));
}
