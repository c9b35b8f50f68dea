// A form for each kind of input: its nodes, and a function that reads a request from them.
//
// A request has `body`, which is JSON text, or `files`; or a `problem`, if something is missing. It may have `query`. For showing the
// result, it has `inputs`, and `items`: a text or a file for each prediction.

import { element, quiet } from "./dom.js";
import { fileForm } from "./files.js";
import { isListOrObject, stringify } from "./json.js";

export const BODY_START = '{"inputs": ';
const SHORT_TEXT = 40;
const MORE_TEXTS = ["A fast fox jumps over a dog.", "The invoice is due on Friday."];
const drafts = new Map(); // what has been typed, by model and field, so that it outlasts the form

function textField(model, label, value, rows, className = "") {
  const key = JSON.stringify([model.name, label]);
  const area = element("textarea", { value: drafts.get(key) ?? value, rows, className, dir: "auto" });
  area.addEventListener("input", () => drafts.set(key, area.value));
  return { area, node: element("label", {}, label, area), lines: () => area.value.split("\n").filter((line) => line.trim()) };
}

const request = (inputs, items) => ({ inputs, items, body: stringify({ inputs }) });

function textForm(model) {
  const text = textField(model, "Text", model.example.text ?? model.example, 3);
  if (model.view.form !== "text-pair") return { nodes: [text.node], read: () => request(text.area.value) };
  const pair = textField(model, "Second text, for a model that compares two", model.example.text_pair ?? "", 1);
  const read = () => request(pair.area.value ? { text: text.area.value, text_pair: pair.area.value } : text.area.value);
  return { nodes: [text.node, pair.node], read };
}

function textsForm(model) {
  const { node, lines } = textField(model, "Texts, one on each line", [model.example, ...MORE_TEXTS].join("\n"), 4);
  return { nodes: [node], read: () => ({ ...request(lines(), lines()), problem: !lines().length && "Give at least one text." }) };
}

function documentsForm(model) {
  const query = textField(model, "Query", model.example.text ?? "a funny film", 1);
  const usual = [model.example.text_pair ?? "A comedy that never lets up.", MORE_TEXTS[1]];
  const { node, lines } = textField(model, "Documents, one on each line", usual.join("\n"), 4);
  const pairs = () => lines().map((text_pair) => ({ text: query.area.value, text_pair }));
  return { nodes: [query.node, node], read: () => ({ ...request(pairs(), lines()), problem: !lines().length && "Give at least one document to rank." }) };
}

function fieldsForm(model) {
  const fields = Object.entries(model.example).map(([key, value]) => {
    const label = key[0].toUpperCase() + key.slice(1);
    return { key, ...textField(model, label, value, value.length > SHORT_TEXT ? 5 : 1) };
  });
  const read = () => request(Object.fromEntries(fields.map(({ key, area }) => [key, area.value])));
  return { nodes: fields.map(({ node }) => node), read };
}

function jsonForm(model) {
  const example = stringify(model.example ?? []);
  const { area, node } = textField(model, "Inputs, as JSON", example, 5, "json");
  const listed = (tensors) => tensors.map(({ name, dtype, shape }) => `${name}: ${dtype} [${shape.join(", ").replaceAll("-1", "any")}]`).join("; ");
  const help = model.hooks || !model.inputs ? [] : [quiet(`Send a list of rows. One row takes ${listed(model.inputs)}, and gives ${listed(model.outputs)}.`)];
  // Sent as typed, so that the server's own parser judges it.
  return { nodes: [node, ...help], read: () => ({ body: `${BODY_START}${area.value}}`, isExample: area.value === example }) };
}

/** Whichever of the two was changed last is sent. */
function jsonOrFileForm(model) {
  const json = jsonForm(model);
  const file = fileForm("any");
  file.input.required = false;
  json.nodes[0].addEventListener("input", () => (file.input.value = ""));
  return { nodes: [...json.nodes, ...file.nodes], read: () => (file.input.files.length ? file : json).read() };
}

function photosAndTextsForm(model) {
  const [photos, texts] = [fileForm("image", true), textField(model, "Texts to compare, one on each line", "", 2)];
  const requireOne = () => (photos.input.required = !texts.lines().length);
  texts.area.addEventListener("input", requireOne);
  requireOne();
  const read = () => {
    const [alone, lines] = [photos.read(), texts.lines()];
    const inputs = [...alone.items.map(({ url }) => ({ image: url })), ...lines.map((text) => ({ text }))];
    return lines.length ? request(inputs, [...alone.items, ...lines]) : alone;
  };
  return { nodes: [...photos.nodes, texts.node], read };
}

const withQuery = (request, more) => ({ ...request, query: { ...request.query, ...more } });

/** A parameter that is important enough for a field of its own. It is left out while that is empty. */
function withField(model, name, label, { nodes, read }) {
  const { area, node } = textField(model, label, "", 1);
  return { nodes: [...nodes, node], read: () => withQuery(read(), area.value.trim() ? { [name]: area.value.trim() } : {}) };
}

/** The server reads numbers and words from the query. Lists and objects need a JSON body, and go into it as typed. */
function withOtherParameters(model, names, { nodes, read }) {
  const fields = names.map((name) => ({ name, ...textField(model, name, "", 1, "json") }));
  const hasDraft = fields.some(({ area }) => area.value);
  const details = element("details", { open: hasDraft }, element("summary", {}, "Parameters"), ...fields.map(({ node }) => node));
  const readAll = () => {
    const request = read();
    const given = fields.map(({ name, area }) => [name, area.value.trim()]).filter(([, text]) => text);
    const { inBody, inQuery = [] } = Object.groupBy(given, ([, text]) => (request.body && isListOrObject(text) ? "inBody" : "inQuery"));
    const written = inBody?.map(([name, text]) => `${stringify(name)}: ${text}`).join(", ");
    const body = inBody && { body: `${request.body.slice(0, -1)}, "parameters": {${written}}}`, isExample: false };
    return { ...withQuery(request, Object.fromEntries(inQuery)), ...body, hasOwnParameters: given.length > 0 };
  };
  return { nodes: [...nodes, details], read: readAll };
}

function inputForm(model) {
  const { form, compares_inputs, ranks_documents } = model.view;
  if (form === "image" || form === "audio") return fileForm(form, compares_inputs);
  if (form === "image-or-text") return photosAndTextsForm(model);
  if (form === "json") return model.task === "chain" ? jsonOrFileForm(model) : jsonForm(model);
  if (ranks_documents) return documentsForm(model);
  if (compares_inputs) return textsForm(model);
  return form === "text-pair" || typeof model.example === "string" ? textForm(model) : fieldsForm(model);
}

/** Returns the name of the task's main parameter, or null, and the form with that parameter added. */
function withMainParameter(model, form) {
  const { takes_labels, result } = model.view;
  if (takes_labels) return ["candidate_labels", withField(model, "candidate_labels", "Your own labels, separated by commas", form)];
  if (result === "text") return ["max_new_tokens", withField(model, "max_new_tokens", "Most tokens in the answer, if not the model's own limit", form)];
  if (result === "transcript") return ["timestamps", { ...form, read: () => withQuery(form.read(), { timestamps: "segment" }) }];
  return [null, form];
}

export function formFor(model) {
  const [taken, form] = withMainParameter(model, inputForm(model));
  const others = model.parameters.filter((name) => name !== taken);
  return others.length ? withOtherParameters(model, others, form) : form;
}
