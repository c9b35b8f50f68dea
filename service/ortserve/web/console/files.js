// Choosing files, and reading them.

import { element } from "./dom.js";

const KINDS = {
  image: { accept: "image/*,.heic,.heif,.tif,.tiff", noun: "photo", name: "photo.jpg" },
  audio: { accept: "audio/*,.webm", noun: "recording", name: "speech.wav" },
  any: { accept: "", noun: "file", name: "file" },
};

export const filesIn = ({ items = [] }) => items.flatMap((item) => item.file ?? []);

/** Null if the file cannot be read, which `asForm` then reports. */
const dataUrl = (file) =>
  new Promise((resolve) => Object.assign(new FileReader(), { onloadend: (event) => resolve(event.target.result) }).readAsDataURL(file));

export function fileForm(kind, multiple = false) {
  const { accept, noun, name } = KINDS[kind];
  const input = element("input", { type: "file", accept, required: true, multiple });
  const invitation = multiple ? `Choose ${noun}s to compare, or drop them` : `Choose a ${noun}, or drop one`;
  const zone = element("label", { className: "drop" }, `${invitation} here`, input);
  let items = [];
  let latest;
  input.onchange = async () => {
    const files = (latest = [...input.files]);
    const read = await Promise.all(files.map(async (file) => ({ file, url: await dataUrl(file) })));
    if (files !== latest) return;
    items = read;
    if (files.length) input.form?.requestSubmit();
    else input.dispatchEvent(new Event("input", { bubbles: true }));
  };
  zone.ondragover = (event) => event.preventDefault();
  zone.ondrop = (event) => {
    event.preventDefault();
    const chosen = new DataTransfer();
    for (const file of [...event.dataTransfer.files].slice(0, multiple ? undefined : 1)) chosen.items.add(file);
    if (!chosen.files.length) return;
    input.files = chosen.files;
    input.onchange();
  };
  const files = () => (items.length ? items.map(({ file }) => file) : [new File([], name)]);
  return { nodes: [zone], input, read: () => ({ files: files(), items }) };
}

/**
 * Rejects with a message for the user. A failure to read a file during the upload would look like one of the network.
 * In a form, even an empty file or one that looks like JSON reaches the model as a file.
 */
export async function asForm(files) {
  const form = new FormData();
  for (const file of files) {
    const content = await file.arrayBuffer().catch(() => {
      throw new Error(`${file.name} cannot be read. It may be a folder, or have been moved or changed. Choose a file again.`);
    });
    form.append("file", new Blob([content]), file.name);
  }
  return form;
}
