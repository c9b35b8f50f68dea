// A recording's player, and a transcript that follows it.

import { element, headline, message } from "./dom.js";

const clock = (seconds) => new Date(seconds * 1000).toISOString().slice(seconds < 3600 ? 14 : 11, 19);

export function playerOf({ url }) {
  const player = element("audio", { controls: true, src: url });
  const why = message("This browser cannot play the recording's format. The server could read it.", "warning");
  why.hidden = true;
  player.addEventListener("error", () => {
    player.hidden = true;
    why.hidden = false;
  });
  return { player, nodes: [player, why] };
}

/** The segment that is being played is marked, and pressing one plays it. */
export function transcript(player, { text, chunks }) {
  if (!text) return [headline("Nothing was heard.")];
  const lines = chunks.map((chunk) => {
    const onclick = () => {
      player.currentTime = chunk.start;
      player.play().catch(() => {}); // the player's own error says why
    };
    return element("button", { type: "button", onclick }, element("small", {}, clock(chunk.start)), element("span", { dir: "auto" }, chunk.text));
  });
  const list = element("div", { className: "transcript" }, ...lines);
  player.addEventListener("error", () => lines.forEach((line) => (line.disabled = true)));
  player.ontimeupdate = () => {
    const now = chunks.findLastIndex(({ start, end }) => start <= player.currentTime && player.currentTime < end);
    if (now >= 0 && lines[now].ariaCurrent !== "true") list.scrollTop = lines[now].offsetTop - list.clientHeight / 3;
    lines.forEach((line, index) => (line.ariaCurrent = index === now));
  };
  return [list];
}
