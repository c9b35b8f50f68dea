// Polls the server, and keeps the page on the model that the URL names.

import { byId, element, say } from "./dom.js";
import { showFacts, showState, showWarnings } from "./facts.js";
import { forgetReadings, record, showLive } from "./live.js";
import { ask, askJson, keepKey, modelPath, storedKey } from "./server.js";
import { offerTrial } from "./trial.js";
import { hasVersions, showVersions } from "./versions.js";

const POLL_MS = 1000;
const SILENCE_MS = 3500;
// What is on the page, so that a poll rebuilds nothing that has focus or typed text.
const shown = { list: "", facts: "", warnings: "", form: "", formOf: "" };
const heardAt = { models: Date.now(), metrics: Date.now() };
let models = [];

const anchor = (name) => `#${encodeURIComponent(name)}`;
const pause = () => new Promise((resolve) => setTimeout(resolve, POLL_MS));

/** The model whose form is open stays on the page, even while the server does not list it. */
function chosenModel() {
  const named = models.find((each) => anchor(each.name) === location.hash);
  if (!named && shown.formOf && anchor(shown.formOf) === location.hash) return { name: shown.formOf, state: "gone", versions: {} };
  return named ?? models.find((each) => each.default) ?? models.find((each) => each.state === "ready") ?? models[0];
}

function hasChanged(part, value) {
  const before = shown[part];
  shown[part] = JSON.stringify(value);
  return before !== shown[part];
}

function showList(chosen) {
  const titles = models.map((each) => (each.state === "ready" ? each.name : `${each.name} (${each.state})`));
  if (hasChanged("list", titles)) {
    byId("models").replaceChildren(...models.map((each, index) => element("a", { href: anchor(each.name) }, titles[index])));
  }
  models.forEach((each, index) => byId("models").children[index].setAttribute("aria-current", each === chosen));
}

async function showForm(model) {
  byId("try").hidden = shown.formOf !== model.name;
  if (model.state !== "ready" || !hasChanged("form", [model.name, model.view, model.hooks, model.inputs])) return;
  const example = await askJson(`${modelPath("models", model.name)}/example`).catch(() => null);
  if (!example || model.name !== chosenModel()?.name) return void (shown.form = "");
  offerTrial({ ...model, example: example.inputs });
  [shown.formOf, byId("try").hidden] = [model.name, false];
  history.replaceState(null, "", anchor(model.name)); // so that no other model takes its place
}

async function show() {
  const model = chosenModel();
  showList(model);
  byId("model").hidden = !model;
  say("empty", model ? "" : "No model is served.");
  if (!model) return;
  const isReady = model.state === "ready";
  showState(model);
  if (hasChanged("warnings", model.warnings ?? [])) showWarnings(model.warnings ?? []);
  byId("details").hidden = !isReady;
  byId("versions").hidden = !hasVersions(model);
  if (isReady && hasChanged("facts", { ...model, stage: null, rollout: null })) showFacts(model);
  if (isReady) showLive(model.name);
  await Promise.all([showForm(model), isReady && hasVersions(model) && showVersions(model, () => chosenModel()?.name)]);
}

function askForKey() {
  say("notice", storedKey() === null ? "" : "That key is wrong.", "problem");
  byId("model").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
  byId("key").select();
  return new Promise((resolve) => {
    byId("unlock").onsubmit = (event) => {
      event.preventDefault();
      keepKey(byId("key").value);
      resolve();
    };
  });
}

async function pollModels() {
  for (;;) {
    try {
      ({ models } = await askJson("models"));
      heardAt.models = Date.now();
      byId("unlock").hidden = true;
      showSilence("");
      show();
      await pause();
    } catch (error) {
      if (error.status !== 401) showSilence(error.message);
      await (error.status === 401 ? askForKey() : pause());
    }
  }
}

/** On its own, since a proxy may refuse /metrics and pass the rest. */
async function pollMetrics() {
  for (;;) {
    try {
      record(await ask("metrics"));
      heardAt.metrics = Date.now();
      say("no-metrics", "");
    } catch (error) {
      forgetReadings();
      say("no-metrics", error.status ? `There are no live figures, because /metrics cannot be read. ${error.message}` : "", "warning");
    }
    await pause();
  }
}

function showSilence(cause) {
  const since = new Date(heardAt.models).toLocaleTimeString();
  say("notice", cause && `${cause}${models.length ? ` What you see is from ${since}.` : ""}`, "problem");
  byId("details").classList.toggle("outdated", Boolean(cause));
}

// A server that is paused or stuck refuses nothing, so only the time tells.
setInterval(() => {
  const isSilent = (source) => Date.now() - heardAt[source] > SILENCE_MS;
  if (isSilent("metrics")) forgetReadings();
  if (isSilent("metrics") && chosenModel()) showLive(chosenModel().name);
  if (isSilent("models") && byId("unlock").hidden && byId("notice").hidden) showSilence("The server does not answer.");
}, POLL_MS);
addEventListener("hashchange", show);
pollModels();
pollMetrics();
