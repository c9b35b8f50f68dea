// A form for each kind of input: its nodes, and a function that reads {body, inputs} or {body, file} from them.

import { element } from "./dom.js";

function textField(label, value, rows, className = "") {
  const area = element("textarea", { value, rows, className, dir: "auto" });
  return { area, node: element("label", {}, label, area) };
}

const request = (inputs) => ({ inputs, body: JSON.stringify({ inputs }) });

function textForm(model) {
  const text = textField("Text", model.example, 3);
  if (model.task !== "text-classification") return { nodes: [text.node], read: () => request(text.area.value) };
  const pair = textField("Second text, for a model that compares two", "", 1);
  const read = () => request(pair.area.value ? { text: text.area.value, text_pair: pair.area.value } : text.area.value);
  return { nodes: [text.node, pair.node], read };
}

function questionForm({ example }) {
  const [question, context] = [textField("Question", example.question, 1), textField("Context", example.context, 5)];
  const read = () => request({ question: question.area.value, context: context.area.value });
  return { nodes: [question.node, context.node], read };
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
  if (model.task === "image-classification") return photoForm();
  if (model.hooks || model.task === "tensor") return jsonForm(model);
  return model.task === "question-answering" ? questionForm(model) : textForm(model);
}
