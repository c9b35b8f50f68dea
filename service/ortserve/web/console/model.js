// Keeps the page on the model that the URL names.

import { byId, say } from "./dom.js";
import { showFacts, showState, versionToShow } from "./facts.js";
import { anchor, showList } from "./list.js";
import { showLive } from "./live.js";
import { askJson, modelPath, storedKey } from "./server.js";
import { offerTrial } from "./trial.js";
import { hasVersions, showVersions } from "./versions.js";

const form = { model: null, madeFor: null }; // so that a poll does not rebuild it
const loads = new Map(); // by model, the loads that the button began: null while one runs, or else why it failed
let chosen;

/** Gives the last answer for a path at once, and asks for the next, one request at a time. */
function latestAnswer(onArrival) {
  let last = {};
  let isAsking = false;
  const renew = async (path) => {
    isAsking = true;
    const answer = await askJson(path).catch(() => null);
    isAsking = false;
    if (!answer) return;
    last = { path, answer };
    onArrival();
  };
  return (path, asksAgain) => {
    if (asksAgain && !isAsking) renew(path);
    return last.path === path ? last.answer : null;
  };
}

const comparisonsAt = latestAnswer(() => showDetails(false));
const versionAt = latestAnswer(() => showDetails(false));

/** The model whose form is open stays on the page, even while the server does not list it. */
function choose(models) {
  const named = models.find((each) => anchor(each.name) === location.hash);
  if (!named && form.model && anchor(form.model) === location.hash) return { name: form.model, state: "gone", versions: {} };
  return named ?? models.find((each) => each.default) ?? models.find((each) => each.state === "ready") ?? models[0];
}

const keepChosen = (name) => history.replaceState(null, "", anchor(name));
const examplePath = (name) => `${modelPath("models", name)}/example`;

async function showForm(model) {
  byId("try").hidden = form.model !== model.name;
  const shape = JSON.stringify([model.name, model.view, model.hooks, model.inputs, model.parameters, storedKey() !== null]);
  // Asking for the example would load a model that is only being looked at.
  if (model.state !== "ready" || form.madeFor === shape) return;
  form.madeFor = shape;
  const example = await askJson(examplePath(model.name)).catch(() => null);
  if (form.madeFor !== shape) return;
  if (!example || model.name !== chosen?.name) return void (form.madeFor = null);
  offerTrial({ ...model, example: example.inputs });
  form.model = model.name;
  byId("try").hidden = false;
  keepChosen(model.name);
}

function showLoading() {
  if (chosen?.state === "ready") loads.delete(chosen.name);
  const outcome = loads.get(chosen?.name);
  byId("unloaded").hidden = chosen?.state !== "unloaded";
  say("load", outcome === null ? "Loading…" : "Load it now");
  say("load-failure", chosen?.error ? "" : (outcome ?? ""), "problem");
}

byId("load").onclick = async () => {
  const { name } = chosen;
  if (loads.get(name) === null) return;
  keepChosen(name);
  loads.set(name, null);
  showLoading();
  await askJson(examplePath(name), { signal: null }).then(
    () => loads.delete(name),
    (error) => loads.set(name, error.message),
  );
  showLoading();
};

function showDetails(asksAgain) {
  byId("details").hidden = chosen?.state !== "ready";
  if (byId("details").hidden) return;
  const path = modelPath("models", chosen.name);
  showLive(chosen);
  byId("versions").hidden = !hasVersions(chosen);
  if (hasVersions(chosen)) showVersions(chosen, comparisonsAt(`${path}/comparison`, asksAgain));
  const version = versionToShow(chosen);
  showFacts(version === chosen.version ? chosen : versionAt(`${path}?${new URLSearchParams({ version })}`, asksAgain));
}

export function showModel(models, isLocked) {
  chosen = isLocked ? undefined : choose(models);
  showList(models, chosen);
  byId("model").hidden = !chosen;
  if (!chosen) return;
  showState(chosen);
  showLoading();
  showDetails(true);
  showForm(chosen);
}
