// Brings the page up to date in place, so that a refresh keeps focus, scroll and open logs.
// It is not morphdom, which is published only for npm: the dashboard has no build step and loads nothing
// from outside. Our handlers, open logs and held lists would still need half of this code as its hooks.
import { make } from "./elements.js";
import { number } from "./formats.js";

const HANDLERS = ["onclick", "onsubmit", "onchange", "onfocus"];

// With `holdsLists`, rows do not move under a reader. A button offers the newer ones.
export function patch(parent, wanted, holdsLists = false) {
  const unused = [...parent.childNodes];
  const nodes = wanted.filter(Boolean).map((fresh) => {
    const at = unused.findIndex((old) => old.nodeName === fresh.nodeName && keyOf(old) === keyOf(fresh));
    return at < 0 ? fresh : update(unused.splice(at, 1)[0], fresh, holdsLists);
  });
  unused.forEach((old) => old.remove());
  nodes.forEach((node, at) => parent.childNodes[at] === node || parent.insertBefore(node, parent.childNodes[at] ?? null));
}

const keyOf = (node) => node.id || node.dataset?.key;

function update(old, fresh, holdsLists) {
  if (!old.attributes) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (holdsLists && isBeingRead(old) && rowsOf(old) !== rowsOf(fresh)) {
    offerNewer(old, fresh);
  } else if (!("keep" in old.dataset && "keep" in fresh.dataset)) {
    for (const { name } of [...old.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    for (const name of HANDLERS) old[name] = fresh[name];
    patch(old, [...fresh.childNodes], holdsLists);
  }
  return old;
}

const rowsOf = (list) => [...list.querySelectorAll("tr[data-key]")].map(keyOf).join();

function isBeingRead(element) {
  if (!element.matches(".list")) return false;
  const { top, bottom } = element.getBoundingClientRect();
  const hasSelection = !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
  return (top < 0 && bottom > 0) || hasSelection || element.querySelector("details[open], tr :focus");
}

function offerNewer(old, fresh) {
  const more = fresh.dataset.total - old.dataset.total;
  const button = old.querySelector(".newer") ?? old.appendChild(make("button", { className: "newer" }));
  button.textContent = more > 0 ? `Show ${number(more)} newer` : "Show the changes";
  button.onclick = () => old.replaceWith(fresh);
}
