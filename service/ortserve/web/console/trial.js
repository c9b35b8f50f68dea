// Trying a model: the form, its answer, and the same request as a curl command.

import { KEY_FROM_VARIABLE, curlCommand, keyAsText } from "./curl.js";
import { byId, message, quiet, say } from "./dom.js";
import { asForm, filesIn } from "./files.js";
import { BODY_START, formFor } from "./forms.js";
import { resultNodes, stepNodes } from "./results.js";
import { askJson, predictPath, storedKey } from "./server.js";

const CUT = {
  text: "The answer ended at the limit on its tokens, or the input was cut to fit the model.",
  transcript: "Some of the transcript ended at the model's limit, or in a repetition.",
};

let pending = new AbortController();

/** The server counts from the start of the body, and the user from the start of what they typed. */
const placedInField = (text) =>
  text.replace(/line (\d+) column (\d+) \(char \d+\)/, (_, line, column) => `line ${line} column ${line === "1" ? Math.max(column - BODY_START.length, 1) : column}`);

function showResult(nodes, isBusy = false) {
  byId("result").replaceChildren(...nodes);
  byId("result").setAttribute("aria-busy", isBusy);
}

async function answerNodes(model, request, signal) {
  if (request.problem) throw new Error(request.problem);
  const form = await asForm(filesIn(request));
  const started = performance.now();
  const options = { method: "POST", body: request.body ?? form, signal };
  const { predictions, truncated, version, steps } = await askJson(predictPath(model.name, request.query), options);
  const note = quiet(`Version ${version} answered in ${Math.round(performance.now() - started)} ms.`);
  const cut = truncated.length ? [message(CUT[model.view.result] ?? "The text was cut to fit the model.", "warning")] : [];
  return [...(await resultNodes(model, request, predictions)), ...cut, ...(steps ? stepNodes(steps) : []), note];
}

async function predict(model, request) {
  pending.abort();
  const { signal } = (pending = new AbortController());
  showResult([message("Waiting for the answer…", "busy")], true);
  const explained = (error) => [message(error.status === 400 ? placedInField(error.message) : error.message, "problem")];
  const nodes = await answerNodes(model, request, signal).catch(explained);
  if (!signal.aborted) showResult(nodes);
}

function markOutdated(isOutdated) {
  byId("result").classList.toggle("outdated", isOutdated);
  say("edited", isOutdated ? "The input has changed since this request. Press Predict again." : "", "warning");
}

// The Clipboard API is missing over plain HTTP, which is how a server on another machine is often reached.
function copy(button, text) {
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  getSelection().selectAllChildren(byId("curl"));
  document.addEventListener("copy", fill);
  say("copied", document.execCommand("copy") ? `Copied${button === "copy-key" ? ", with your key in it" : ""}.` : "Press Ctrl+C.");
  document.removeEventListener("copy", fill);
}

export function offerTrial(model) {
  const [form, { nodes, read }] = [byId("try"), formFor(model)];
  const command = (keyHeader = storedKey() && KEY_FROM_VARIABLE) => curlCommand(model.name, read(), keyHeader);
  const showCommand = () => {
    byId("curl").textContent = command();
    say("copied", "");
  };
  pending.abort();
  byId("fields").replaceChildren(...nodes);
  showResult([]);
  markOutdated(false);
  showCommand();
  byId("copy-key").hidden = byId("key-hint").hidden = !storedKey();
  byId("copy").onclick = () => copy("copy", command());
  byId("copy-key").onclick = () => copy("copy-key", command(keyAsText(storedKey())));
  byId("fields").oninput = () => {
    showCommand();
    markOutdated(byId("result").hasChildNodes());
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    showCommand();
    markOutdated(false);
    predict(model, read());
  };
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
}
