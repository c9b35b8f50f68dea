// Polls the server, and keeps the page on the model that the URL names.

import { byId, element, say } from "./dom.js";
import { showFacts } from "./facts.js";
import { record, showLive } from "./live.js";
import { ask, askJson, hasKey, keepKey, modelPath } from "./server.js";
import { offerTrial } from "./trial.js";
import { hasVersions, showVersions } from "./versions.js";

const POLL_MS = 1000;
// What is on the page, so that a poll rebuilds nothing that has focus or typed text.
const shown = { list: "", form: "", facts: "" };
let models = [];

const anchor = (model) => `#${encodeURIComponent(model.name)}`;

function chosenModel() {
  const preferences = [(each) => anchor(each) === location.hash, (each) => each.default, (each) => each.state === "ready"];
  return preferences.map((fits) => models.find(fits)).find(Boolean) ?? models[0];
}

function hasChanged(part, value) {
  const before = shown[part];
  shown[part] = JSON.stringify(value);
  return before !== shown[part];
}

function showList(chosen) {
  const titles = models.map((each) => (each.state === "ready" ? each.name : `${each.name} (${each.state})`));
  if (hasChanged("list", titles)) {
    byId("models").replaceChildren(...models.map((each, index) => element("a", { href: anchor(each) }, titles[index])));
  }
  models.forEach((each, index) => byId("models").children[index].setAttribute("aria-current", each === chosen));
}

async function show() {
  const model = chosenModel();
  showList(model);
  byId("model").hidden = !model;
  if (!model) return say("notice", "No model is served.");
  const ready = model.state === "ready";
  say("name", model.name);
  say("summary", [model.task, model.source].filter(Boolean).join(" · "));
  say("state", [model.stage, model.error].filter(Boolean).join(". "));
  byId("details").hidden = !ready;
  if (ready && hasChanged("facts", { ...model, stage: null, rollout: null })) showFacts(model);
  if (ready) showLive(model.name);
  byId("versions").hidden = !hasVersions(model);
  if (ready && hasVersions(model)) {
    const comparisons = await askJson(`${modelPath("models", model.name)}/comparison`);
    if (model.name !== chosenModel()?.name) return;
    showVersions(model, comparisons);
  }
  if (hasChanged("form", [model.name, ready, model.task, model.hooks, model.inputs])) {
    byId("try").hidden = true;
    const example = ready && (await askJson(`${modelPath("models", model.name)}/example`).catch(() => void (shown.form = "")));
    if (example && model.name === chosenModel().name) offerTrial({ ...model, example: example.inputs });
  }
}

async function poll() {
  try {
    const [list, metrics] = await Promise.all([askJson("models"), ask("metrics").then((response) => response.text())]);
    models = list.models;
    record(metrics);
    say("notice", "");
    byId("unlock").hidden = true;
    await show();
  } catch (error) {
    if (error.status === 401) return askForKey();
    say("notice", error.message);
  }
  setTimeout(poll, POLL_MS);
}

function askForKey() {
  say("notice", hasKey() ? "That key is wrong." : "");
  byId("model").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
  byId("key").select();
  byId("unlock").onsubmit = (event) => {
    event.preventDefault();
    byId("unlock").onsubmit = (again) => again.preventDefault();
    keepKey(byId("key").value);
    poll();
  };
}

addEventListener("hashchange", show);
poll();
