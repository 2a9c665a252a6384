// Brings an element up to date in place, so that focus, selection, scrolling and typed text survive.
"use strict";

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) return morphText(old, fresh.data);
  if (old.matches("dialog[open]") || old.isEqualNode(fresh)) return;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

function morphText(node, text) {
  if (node.data === text) return;
  // Output is a reversed column, so its end is at 0.
  const output = node.parentElement.closest(".output");
  if (text.startsWith(node.data)) {
    const height = output?.scrollHeight, top = output?.scrollTop;
    node.appendData(text.slice(node.data.length));
    if (top < -1) output.scrollTop = top - (output.scrollHeight - height);
  } else if (!isSelected(node) && !(output?.scrollTop < -1)) {
    node.data = text;
  }
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Children are paired by id or data-key, and the others by their order among those of their kind.
function keyedChildren(parent) {
  const counts = new Map(), children = new Map();
  for (const child of parent.childNodes) {
    const kind = `${child.nodeName} ${child.id || child.dataset?.key || ""}`, count = counts.get(kind) ?? 0;
    counts.set(kind, count + 1);
    children.set(`${kind} ${count}`, child);
  }
  return children;
}

function morphChildren(old, fresh) {
  const before = keyedChildren(old), after = keyedChildren(fresh);
  for (const [key, child] of before) {
    if (!after.has(key)) child.remove();
  }
  let place = old.firstChild;
  for (const [key, child] of after) {
    const kept = before.get(key);
    // Moving an element would drop its focus and selection, so the space between elements gives way.
    while (kept?.nodeType === Node.ELEMENT_NODE && place !== kept && place.nodeType === Node.TEXT_NODE) {
      const space = place;
      place = place.nextSibling;
      space.remove();
    }
    if (kept && kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? child, place);
    if (kept) morph(kept, child);
  }
}
