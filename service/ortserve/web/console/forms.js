// A form for each kind of input: its nodes, and a function that reads {body, inputs} and perhaps {file, query} from them.

import { element } from "./dom.js";

const SHORT_TEXT = 40;

function textField(label, value, rows, className = "") {
  const area = element("textarea", { value, rows, className, dir: "auto" });
  return { area, node: element("label", {}, label, area) };
}

const request = (inputs) => ({ inputs, body: JSON.stringify({ inputs }) });

function textForm(model) {
  const text = textField("Text", model.example.text ?? model.example, 3);
  if (model.view.form !== "text-pair") return { nodes: [text.node], read: () => request(text.area.value) };
  const pair = textField("Second text, for a model that compares two", model.example.text_pair ?? "", 1);
  const read = () => request(pair.area.value ? { text: text.area.value, text_pair: pair.area.value } : text.area.value);
  return { nodes: [text.node, pair.node], read };
}

function fieldsForm({ example }) {
  const fields = Object.entries(example).map(([key, value]) => {
    const label = key[0].toUpperCase() + key.slice(1);
    return { key, ...textField(label, value, value.length > SHORT_TEXT ? 5 : 1) };
  });
  const read = () => request(Object.fromEntries(fields.map(({ key, area }) => [key, area.value])));
  return { nodes: fields.map(({ node }) => node), read };
}

function jsonForm({ example }) {
  const { area, node } = textField("Inputs, as JSON", JSON.stringify(example ?? []), 5, "json");
  // Sent as typed, since JavaScript would round a large integer.
  return { nodes: [node], read: () => ({ body: `{"inputs":${area.value}}` }) };
}

function fileForm(kind) {
  const isPhoto = kind === "image";
  const input = element("input", { type: "file", accept: isPhoto ? "image/*,.heic" : "audio/*,.webm", required: true });
  const preview = isPhoto ? element("img", { alt: "The chosen photo" }) : element("audio", { controls: true });
  const zone = element("label", { className: "drop" }, `Choose a ${isPhoto ? "photo" : "recording"}, or drop one here`, input, preview);
  preview.hidden = true;
  input.onchange = () => {
    if (!input.files.length) return;
    URL.revokeObjectURL(preview.src);
    preview.src = URL.createObjectURL(input.files[0]);
    input.form.requestSubmit();
  };
  preview.onload = preview.onloadedmetadata = preview.onerror = (event) => (preview.hidden = event.type === "error");
  zone.ondragover = (event) => event.preventDefault();
  zone.ondrop = (event) => {
    event.preventDefault();
    input.files = event.dataTransfer.files;
    input.onchange();
  };
  const read = () => ({ body: input.files[0], file: input.files[0]?.name ?? (isPhoto ? "photo.jpg" : "speech.wav"), inputs: preview.src });
  return { nodes: [zone], read, input };
}

function photoOrTextForm() {
  const [photo, text] = [fileForm("image"), textField("Or a text, for its vector", "", 1)];
  text.area.oninput = () => (photo.input.required = !text.area.value);
  return { nodes: [...photo.nodes, text.node], read: () => (text.area.value ? request({ text: text.area.value }) : photo.read()) };
}

function withLabels({ nodes, read }) {
  const { area, node } = textField("Your own labels, between commas", "", 1);
  const query = () => (area.value.trim() ? `?${new URLSearchParams({ candidate_labels: area.value })}` : "");
  return { nodes: [node, ...nodes], read: () => ({ ...read(), query: query() }) };
}

function inputForm(model) {
  const { form } = model.view;
  if (form === "image" || form === "audio") return fileForm(form);
  if (form === "image-or-text") return photoOrTextForm();
  if (form === "json") return jsonForm(model);
  return form === "text-pair" || typeof model.example === "string" ? textForm(model) : fieldsForm(model);
}

export const formFor = (model) => (model.view.takes_labels ? withLabels(inputForm(model)) : inputForm(model));
