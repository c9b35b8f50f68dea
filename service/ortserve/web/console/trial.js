// Trying a model: the form, its answer, and the same request as a curl command.

import { KEY_FROM_VARIABLE, curlCommand, keyAsText } from "./curl.js";
import { byId, element, quiet, say } from "./dom.js";
import { BODY_START, formFor } from "./forms.js";
import { resultNodes } from "./results.js";
import { askJson, modelPath, storedKey } from "./server.js";

const CUT = {
  text: "The answer ended at the limit on its tokens, or the input was cut to fit the model.",
  transcript: "Some of the transcript ended at the model's limit, or in a repetition.",
};

let pending = new AbortController();

function bodyOf({ body, files }) {
  if (!files || files.length === 1) return body ?? files[0];
  const form = new FormData();
  for (const file of files) form.append("file", file);
  return form;
}

/** The server counts from the start of the body, and the user from the start of what they typed. */
const placedInField = (message) =>
  message.replace(/line (\d+) column (\d+) \(char \d+\)/, (_, line, column) => `line ${line} column ${line === "1" ? column - BODY_START.length : column}`);

function showResult(nodes, isBusy = false) {
  byId("result").replaceChildren(...nodes);
  byId("result").setAttribute("aria-busy", isBusy);
}

async function predict(model, request) {
  pending.abort();
  const { signal } = (pending = new AbortController());
  const started = performance.now();
  showResult([element("p", { className: "message busy" }, "Waiting for the answer…")], true);
  let nodes;
  try {
    const path = modelPath("predict", model.name) + (request.query ?? "");
    const { predictions, truncated, version } = await askJson(path, { method: "POST", body: bodyOf(request), signal });
    const cut = truncated.length ? [element("p", { className: "message warning" }, CUT[model.view.result] ?? "The text was cut to fit the model.")] : [];
    const note = quiet(`Version ${version} answered in ${Math.round(performance.now() - started)} ms.`);
    nodes = [...resultNodes(model, request, predictions), ...cut, note];
  } catch (error) {
    nodes = [element("p", { className: "message problem" }, error.status === 400 ? placedInField(error.message) : error.message)];
  }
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
  form.oninput = () => {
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
