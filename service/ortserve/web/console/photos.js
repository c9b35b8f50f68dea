// Photos, and what a model found in them. The server draws the picture, since only it knows what the model saw.

import { scoreBars } from "./bars.js";
import { element, headline, message } from "./dom.js";
import { askJson } from "./server.js";

const GOLDEN_ANGLE = 137.5; // keeps each hue far from those before it
const pictures = new WeakMap();

const colourOf = (rank) => `hsl(${(215 + rank * GOLDEN_ANGLE) % 360} 85% ${rank % 2 ? 38 : 31}%)`;
const withColours = (found) => found.toSorted((a, b) => b.score - a.score).map((each, rank) => ({ ...each, colour: colourOf(rank) }));

async function decoded(src, alt = "") {
  const image = element("img", { src, alt });
  await image.decode();
  return image;
}

/** The `image` may be smaller than the upright photo's `width` and `height`. */
async function pictureOf(file, alt) {
  if (!pictures.has(file)) pictures.set(file, await askJson("preview", { method: "POST", body: file, signal: null }));
  const { url, width, height } = pictures.get(file);
  return { width, height, image: await decoded(url, alt) };
}

const unshown = (error) => message(`The photo cannot be shown. ${error.message}`, "warning");

/** Returns an empty row and adds the thumbnails as they arrive, so that the answer does not wait for them. */
export function thumbnails(files) {
  const row = element("div", { className: "previews" });
  (async () => {
    for (const file of files) row.append(await pictureOf(file, file.name).then(({ image }) => image, unshown));
  })();
  return row;
}

const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

/** Puts each label on the free line nearest to its box's corner. A label that finds none shows only in the list below. */
function placeLabels(frame, labelled) {
  const taken = [];
  const measured = labelled.map(({ outline, label }) => ({ label, left: outline.offsetLeft, top: outline.offsetTop, width: label.offsetWidth, height: label.offsetHeight }));
  const { clientWidth, clientHeight } = frame;
  for (const { label, left, top, width, height } of measured) {
    const x = Math.max(Math.min(left, clientWidth - width), 0);
    const nearest = Math.max(Math.min(top, clientHeight - height), 0);
    const places = [0, -1, 1, -2, 2, 3, 4].map((line) => ({ x, y: nearest + line * (height + 1), width, height }));
    const place = places.find((each) => each.y >= 0 && each.y + height <= clientHeight && !taken.some((other) => overlap(each, other)));
    label.style.visibility = place ? "" : "hidden";
    if (!place) continue;
    Object.assign(label.style, { left: `${place.x}px`, top: `${place.y}px` });
    taken.push(place);
  }
}

function framedBoxes({ image, width, height }, objects) {
  const across = (pixels) => `${(100 * pixels) / width}%`;
  const down = (pixels) => `${(100 * pixels) / height}%`;
  const labelled = objects.map(({ label: text, colour, box: { xmin, ymin, xmax, ymax } }) => {
    const outline = element("div");
    const label = element("small", { dir: "auto" }, text);
    Object.assign(outline.style, { borderColor: colour, left: across(xmin), top: down(ymin), width: across(xmax - xmin), height: down(ymax - ymin) });
    label.style.background = colour;
    return { outline, label };
  });
  const bestOnTop = labelled.map(({ outline }) => outline).reverse();
  const frame = element("div", { className: "photo boxes" }, image, ...bestOnTop, ...labelled.map(({ label }) => label));
  new ResizeObserver(() => placeLabels(frame, labelled)).observe(frame);
  return frame;
}

export async function boxes(file, found) {
  const objects = withColours(found);
  const photo = await pictureOf(file, "The photo, with a box around each object").then((picture) => framedBoxes(picture, objects), unshown);
  return [photo, ...(objects.length ? scoreBars(objects) : [headline("Nothing was found.")])];
}

/** For each pixel, the index of its segment; and each segment with its share of the pixels as `score`. */
async function readMasks(segments, width, height) {
  const scratch = element("canvas", { width, height }).getContext("2d", { willReadFrequently: true });
  scratch.imageSmoothingEnabled = false;
  const owners = new Int32Array(width * height).fill(-1);
  const measured = [];
  for (const [index, { label, mask }] of segments.entries()) {
    scratch.drawImage(await decoded(`data:image/png;base64,${mask}`), 0, 0, width, height);
    const { data } = scratch.getImageData(0, 0, width, height);
    let inside = 0;
    for (let pixel = 0; pixel < owners.length; pixel++) {
      if (data[4 * pixel] < 128) continue;
      owners[pixel] = index;
      inside++;
    }
    measured.push({ label, index, score: inside / owners.length });
  }
  return { owners, measured };
}

function painted(owners, segments, width, height) {
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const palette = [];
  for (const { index, colour } of segments) {
    context.fillStyle = colour;
    context.fillRect(0, 0, 1, 1);
    [palette[index]] = new Uint32Array(context.getImageData(0, 0, 1, 1).data.buffer);
  }
  const pixels = Uint32Array.from(owners, (index) => palette[index] ?? 0);
  context.putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width, height), 0, 0);
  return canvas;
}

export async function masks(file, found) {
  const { image, error } = await pictureOf(file, "The photo, with a colour for each label").catch((error) => ({ error }));
  if (error) return [unshown(error), headline(found.map(({ label }) => label).join(", "))];
  const { naturalWidth: width, naturalHeight: height } = image;
  const { owners, measured } = await readMasks(found, width, height);
  const segments = withColours(measured);
  const canvas = painted(owners, segments, width, height);
  const strength = element("input", { type: "range", min: 0, max: 1, step: 0.05, value: 0.6 });
  strength.oninput = () => (canvas.style.opacity = strength.value);
  strength.oninput();
  const slider = element("label", { className: "quiet" }, "Opacity of the masks. The bars show their shares of the photo", strength);
  return [element("div", { className: "photo" }, image, canvas), slider, ...scoreBars(segments)];
}
