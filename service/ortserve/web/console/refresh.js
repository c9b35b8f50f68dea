// Brings a part of the page up to date in place, so that focus, a selection and the scroll position stay.

import { byId } from "./dom.js";

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data && !isSelected(old)) old.data = fresh.data; // a figure holds still while it is copied
    return;
  }
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the page's policy forbids setting it as an attribute
    else old.setAttribute(name, value);
  }
  patchChildren(old, [...fresh.childNodes]);
}

function patchChildren(parent, nodes) {
  const unused = Map.groupBy(parent.childNodes, identity);
  const kept = nodes.map((fresh) => unused.get(identity(fresh))?.shift());
  for (const old of [...unused.values()].flat()) old.remove();
  let next = parent.firstChild;
  nodes.forEach((fresh, index) => {
    const old = kept[index];
    if (old) patch(old, fresh);
    if (old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? fresh, next);
  });
}

/** Nodes are matched by their `keyed` name, or else by their order. Their event handlers are not updated. */
export const refresh = (id, nodes) => patchChildren(byId(id), nodes);

export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}
