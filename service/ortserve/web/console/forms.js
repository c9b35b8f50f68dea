// A form for each kind of input: its nodes, and a function that reads a request from them.
//
// A request has `body`, which is JSON text, or `files`. It may have `query`, with `hasLabels`. For showing the result, it has `inputs`,
// and `items`: a text or a file for each prediction.

import { element, quiet } from "./dom.js";
import { stringify } from "./json.js";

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
  return { nodes: [node], read: () => request(lines(), lines()) };
}

function documentsForm(model) {
  const query = textField(model, "Query", model.example.text ?? "a funny film", 1);
  const usual = [model.example.text_pair ?? "A comedy that never lets up.", MORE_TEXTS[1]];
  const { node, lines } = textField(model, "Documents, one on each line", usual.join("\n"), 4);
  const pairs = () => lines().map((text_pair) => ({ text: query.area.value, text_pair }));
  return { nodes: [query.node, node], read: () => (lines().length ? request(pairs(), lines()) : request(query.area.value)) };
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
  const help = model.hooks ? [] : [quiet(`Send a list of rows. One row takes ${listed(model.inputs)}, and gives ${listed(model.outputs)}.`)];
  // Sent as typed, so that the server's own parser judges it.
  return { nodes: [node, ...help], read: () => ({ body: `${BODY_START}${area.value}}`, isExample: area.value === example }) };
}

function fileForm(kind, multiple) {
  const isPhoto = kind === "image";
  const input = element("input", { type: "file", accept: isPhoto ? "image/*,.heic" : "audio/*,.webm", required: true, multiple });
  const previews = element("div", { className: "previews" });
  const invitation = multiple ? "Choose photos to compare, or drop them" : `Choose a ${isPhoto ? "photo" : "recording"}, or drop one`;
  const zone = element("label", { className: "drop" }, `${invitation} here`, input, previews);
  let items = [];
  input.onchange = async () => {
    if (!input.files.length) return;
    items = await Promise.all([...input.files].slice(0, multiple ? undefined : 1).map(async (file) => ({ file, url: await dataUrl(file) })));
    const preview = ({ file, url }) => element("img", { src: url, alt: file.name, onerror: (event) => event.target.remove() });
    previews.replaceChildren(...(isPhoto ? items.map(preview) : []));
    input.form?.requestSubmit();
  };
  zone.ondragover = (event) => event.preventDefault();
  zone.ondrop = (event) => {
    event.preventDefault();
    input.files = event.dataTransfer.files;
    input.onchange();
  };
  const files = () => (items.length ? items.map(({ file }) => file) : [new File([], isPhoto ? "photo.jpg" : "speech.wav")]);
  return { nodes: [zone], input, read: () => ({ files: files(), items }) };
}

const dataUrl = (file) =>
  new Promise((resolve) => Object.assign(new FileReader(), { onloadend: (event) => resolve(event.target.result) }).readAsDataURL(file));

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

function withLabels(model, { nodes, read }) {
  const { area, node } = textField(model, "Your own labels, separated by commas", "", 1);
  const query = () => (area.value.trim() ? `?${new URLSearchParams({ candidate_labels: area.value })}` : "");
  return { nodes: [node, ...nodes], read: () => ({ ...read(), query: query(), hasLabels: Boolean(query()) }) };
}

function withLength(model, { nodes, read }) {
  const { area, node } = textField(model, "Most tokens in the answer, if not the model's own limit", "", 1);
  const query = () => (area.value.trim() ? `?${new URLSearchParams({ max_new_tokens: area.value.trim() })}` : "");
  return { nodes: [...nodes, node], read: () => ({ ...read(), query: query() }) };
}

const withTimes = ({ nodes, read }) => ({ nodes, read: () => ({ ...read(), query: "?timestamps=segment" }) });

function inputForm(model) {
  const { form, compares_inputs, ranks_documents } = model.view;
  if (form === "image" || form === "audio") return fileForm(form, compares_inputs);
  if (form === "image-or-text") return photosAndTextsForm(model);
  if (form === "json") return jsonForm(model);
  if (ranks_documents) return documentsForm(model);
  if (compares_inputs) return textsForm(model);
  return form === "text-pair" || typeof model.example === "string" ? textForm(model) : fieldsForm(model);
}

export function formFor(model) {
  const [form, { takes_labels, result }] = [inputForm(model), model.view];
  if (takes_labels) return withLabels(model, form);
  if (result === "text") return withLength(model, form);
  return result === "transcript" ? withTimes(form) : form;
}
