// A form for each kind of input: its nodes, and a function that reads {body, inputs} or {body, file} from them.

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

function photoForm() {
  const input = element("input", { type: "file", accept: "image/*", required: true });
  const preview = element("img", { alt: "The chosen photo", hidden: true });
  const zone = element("label", { className: "drop" }, "Choose a photo, or drop one here", input, preview);
  input.onchange = () => {
    if (!input.files.length) return;
    URL.revokeObjectURL(preview.src);
    preview.src = URL.createObjectURL(input.files[0]);
    input.form.requestSubmit();
  };
  preview.onload = preview.onerror = (event) => (preview.hidden = event.type === "error");
  zone.ondragover = (event) => event.preventDefault();
  zone.ondrop = (event) => {
    event.preventDefault();
    input.files = event.dataTransfer.files;
    input.onchange();
  };
  return { nodes: [zone], read: () => ({ body: input.files[0], file: input.files[0]?.name ?? "photo.jpg" }) };
}

export function formFor(model) {
  const { form } = model.view;
  if (form === "image") return photoForm();
  if (form === "json") return jsonForm(model);
  return form === "text-pair" || typeof model.example === "string" ? textForm(model) : fieldsForm(model);
}
