// Trying a model: the form, its answer, and the same request as a curl line.

import { byId, element } from "./dom.js";
import { formFor } from "./forms.js";
import { resultNodes } from "./results.js";
import { askJson, hasKey, modelPath } from "./server.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
let pending = new AbortController();

function curlLine(path, { body, file, query = "" }) {
  const key = hasKey() ? ' -H "Authorization: Bearer $ORTSERVE_API_KEY"' : "";
  const data = file ? `--data-binary ${shellWord(`@${file}`)}` : `-d ${shellWord(body)}`;
  return `curl ${shellWord(new URL(path + query, location).href)}${key} ${data}`;
}

async function predict(model, path, { body, inputs, query = "" }) {
  pending.abort();
  const { signal } = (pending = new AbortController());
  const started = performance.now();
  let nodes;
  try {
    const { predictions, truncated } = await askJson(path + query, { method: "POST", body, signal });
    const cut = truncated.length ? " The text was cut to fit the model." : "";
    const note = `Answered in ${Math.round(performance.now() - started)} ms.${cut}`;
    nodes = [...resultNodes(model, inputs, predictions), element("p", { className: "quiet" }, note)];
  } catch (error) {
    nodes = [element("p", { className: "problem" }, error.message)];
  }
  if (!signal.aborted) byId("result").replaceChildren(...nodes);
}

export function offerTrial(model) {
  const [form, path, { nodes, read }] = [byId("try"), modelPath("predict", model.name), formFor(model)];
  pending.abort();
  byId("fields").replaceChildren(...nodes);
  byId("result").replaceChildren();
  form.oninput = () => {
    byId("curl").textContent = curlLine(path, read());
    byId("copy").textContent = "Copy";
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    form.oninput();
    predict(model, path, read());
  };
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  form.oninput();
  form.hidden = false;
}

// The Clipboard API is missing over plain HTTP, which is how a server on another machine is often reached.
byId("copy").onclick = () => {
  getSelection().selectAllChildren(byId("curl"));
  byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
};
