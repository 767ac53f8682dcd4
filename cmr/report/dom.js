"use strict";

// Every string from a job enters the page here, as a text node.
function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  for (const child of children.flat(2)) if (child) made.append(child);
  return made;
}

function shape(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

const div = (className, ...children) => element("div", { className }, ...children);
const span = (className, ...children) => element("span", { className }, ...children);
const muted = (text) => text && element("p", { className: "muted" }, text);
const state = (name) => span(`state ${name}`, name);
const section = (id, title, ...children) =>
  element("section", { id }, element("h2", {}, title), ...children);

function styled(made, property, value) {
  made.style.setProperty(property, value);
  return made;
}

function table([headings, ...rows], className = "") {
  const row = (kind, cells) => element("tr", {}, cells.map((cell) => element(kind, {}, cell)));
  const body = rows.map((cells) => row("td", cells));
  return div("scrolls", element("table", { className }, row("th", headings), body));
}

// A key says which node of the page a new one stands for. Others are matched in order.
function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

const keyOf = (node) => `${node.nodeName} ${node.id || (node.dataset?.key ?? "")}`;

// Makes a node like a new one, and replaces nothing that stays. So the selection, the focus,
// the scroll and a click under way all outlast a refresh. Class `own` marks a node that draws itself.
function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) return patchText(old, fresh.data);
  if (old.classList.contains("own")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = value ?? "";
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, [...fresh.childNodes]);
}

function patchChildren(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.get(keyOf(node))?.push(node)) spare.set(keyOf(node), [node]);
  }
  const matches = wanted.map((node) => spare.get(keyOf(node))?.shift());
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  wanted.forEach((node, n) => {
    if (matches[n]) patch(matches[n], node);
    if (matches[n] === next) next = next.nextSibling;
    else parent.insertBefore(matches[n] ?? node, next);
  });
}

function patchText(node, text) {
  let same = 0;
  while (same < text.length && node.data[same] === text[same]) same++;
  if (node.data !== text) node.replaceData(same, node.length - same, text.slice(same));
}
