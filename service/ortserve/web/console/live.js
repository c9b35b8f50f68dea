// Live figures, of a model and of the whole server.

import { element, figure, percent, say, sparkline } from "./dom.js";
import { POINTS, seriesOf } from "./metrics.js";
import { refresh } from "./refresh.js";

const CAUSES = {
  overloaded: "refused because of overload or a rate limit (429)",
  invalid: "refused as invalid (4xx)",
  locked: "refused for lack of a valid key (401)",
  unknown: "for an unknown model or version (404)",
  abandoned: "given up by the client",
  failed: "failed or timed out (5xx)",
};
const REQUEST_TILES = [
  ["Answers/s", (rise, _, seconds) => rise("answered") / seconds],
  ["Answer time, ms", (rise) => (1000 * rise("answer_seconds_sum")) / rise("answer_seconds_count")],
  ["Refused or failed", (rise) => 1 - rise("answered") / rise("requests"), percent],
];
const BATCH_TILES = [
  ["Batch size", (rise) => rise("batch_size_sum") / rise("batch_size_count")],
  ["Queued rows", (_, latest) => latest("queue_depth")],
];

export const REQUEST_TITLES = REQUEST_TILES.map(([title]) => title);
export const requestFigures = (scope) => REQUEST_TILES.map(([, compute, format]) => figure(seriesOf(compute, scope).at(-1), format));

const tiles = (kinds, scope) =>
  kinds.map(([title, compute, format]) => {
    const series = seriesOf(compute, scope);
    const latest = element("strong", {}, figure(series.at(-1), format));
    return element("div", {}, element("span", { className: "quiet" }, title), latest, sparkline(series, POINTS));
  });

function causes(scope) {
  const shares = Object.entries(CAUSES).flatMap(([outcome, words]) => {
    const share = seriesOf((rise) => rise(outcome) / rise("requests"), scope).at(-1);
    return share > 0 ? [`${percent(share)} ${words}`] : [];
  });
  return shares.length ? `Of recent requests: ${shares.join("; ")}.` : "";
}

export function showLive({ name, batching }) {
  refresh("live", tiles([...REQUEST_TILES, ...(batching ? BATCH_TILES : [])], { model: name }));
  say("causes", causes({ model: name }), "warning");
  const early = seriesOf((rise) => rise("requests", { model: "" }) / rise("requests"), {}).at(-1);
  say("refused-early", early > 0 ? `${percent(early)} of the server's requests were refused before they reached any model.` : "", "warning");
}

export function showServerLive() {
  refresh("server-live", tiles(REQUEST_TILES, {}));
  say("server-causes", causes({}), "warning");
}
