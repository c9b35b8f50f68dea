// Polls the server, and shows the key's form, or else the list, the chosen model and the overview.

import { byId, say } from "./dom.js";
import { showModel } from "./model.js";
import { forgetReadings, record } from "./metrics.js";
import { showOverview } from "./overview.js";
import { ask, askJson, forgetKey, keepKey, storedKey } from "./server.js";

const POLL_MS = 1000;
const LONGEST_PAUSE_MS = 5000;
const REST_PER_WORK = 4; // the pause, as a multiple of a poll's duration: with many models, polls are slow
const SILENCE_MS = 3500;
const NOTHING = { models: [], warnings: [] };
const sleepers = new Set();
let listing = NOTHING;
let heardAt;
let isKeyWrong = false;

const isLocked = () => !byId("unlock").hidden;
const pollNow = () => sleepers.forEach((wake) => wake());

function pause(milliseconds) {
  return new Promise((resolve) => {
    const wake = () => sleepers.delete(wake) && resolve();
    sleepers.add(wake);
    setTimeout(wake, milliseconds);
  });
}

/** Calls `read` for ever. A paused or stuck server gives no error, so a slow `read` leads to `onSilence`. */
async function poll(read, onSilence) {
  for (;;) {
    const started = performance.now();
    const key = storedKey();
    const silence = setTimeout(onSilence, SILENCE_MS);
    if (!document.hidden) await read().catch(reportError);
    clearTimeout(silence);
    const rest = Math.min(Math.max(POLL_MS, REST_PER_WORK * (performance.now() - started)), LONGEST_PAUSE_MS);
    const hasNewKey = storedKey() && storedKey() !== key;
    if (!hasNewKey) await pause(rest);
  }
}

function show() {
  byId("server").hidden = listing === NOTHING;
  say("empty", listing === NOTHING || listing.models.length ? "" : "No model is served.");
  showOverview(listing);
  showModel(listing.models, isLocked());
}

function showSilence(cause) {
  const since = listing === NOTHING ? "" : ` What you see is from ${heardAt.toLocaleTimeString()}.`;
  say("notice", cause && cause + since, "problem");
  for (const id of ["details", "server"]) byId(id).classList.toggle("outdated", Boolean(cause));
}

/** Shows the form for the key. Polling goes on, since the server may restart without a key. */
function lock(refusedKey) {
  if (refusedKey !== storedKey()) return; // another has been typed since
  const needsTyping = !isLocked() || refusedKey !== null;
  isKeyWrong ||= refusedKey !== null;
  forgetKey();
  forgetReadings();
  listing = NOTHING;
  byId("unlock").hidden = false;
  say("notice", isKeyWrong ? "That key is wrong." : "", "problem");
  show();
  if (!needsTyping) return;
  byId("key").focus();
  byId("key").select();
}

async function readModels() {
  const key = storedKey();
  try {
    listing = await askJson("models");
  } catch (error) {
    return error.status === 401 ? lock(key) : showSilence(error.message);
  }
  heardAt = new Date();
  isKeyWrong = false;
  byId("unlock").hidden = true;
  showSilence("");
  show();
}

function dropLiveFigures() {
  forgetReadings();
  show();
}

/** Polled apart from the models, since a proxy may refuse /metrics and pass the rest. */
async function readMetrics() {
  if (isLocked()) return;
  try {
    record(await ask("metrics"));
    say("no-metrics", "");
  } catch (error) {
    const isRefused = error.status && error.status !== 401;
    say("no-metrics", isRefused ? `There are no live figures, because /metrics cannot be read. ${error.message}` : "", "warning");
    dropLiveFigures();
  }
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  keepKey(byId("key").value);
  pollNow();
};
byId("filter").oninput = byId("facts-version").onchange = show;
addEventListener("hashchange", show);
document.addEventListener("visibilitychange", pollNow);
poll(readModels, () => showSilence("The server does not answer."));
poll(readMetrics, dropLiveFigures);
