// All data enters the page here, as text nodes. Nothing is parsed as HTML.
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const quiet = (text) => make("p", { className: "quiet" }, text);
export const pre = (text) => make("pre", {}, text);
export const link = (href, text) => make("a", { href }, text);
export const entryLink = (key, text) => link(`#/entries/${key}`, text || key.slice(0, 12));
export const searchLink = (text) => link(`#/entries?${new URLSearchParams({ text })}`, text || "(unnamed)");
export const card = (id, title, ...body) => make("section", { id }, make("h2", {}, title), ...body);
export const wide = (...parts) => Object.assign(card(...parts), { className: "wide" });

// A button for work that can fail, and the line below it that says why.
export function action(label, work) {
  const note = quiet("");
  const onclick = ({ target }) =>
    work(target).then(() => note.replaceChildren(), (error) => note.replaceChildren(error.message));
  return make("div", {}, make("button", { onclick }, label), note);
}

export function table(headings, rows, whenEmpty) {
  if (!rows.length) return quiet(whenEmpty);
  const line = (tag) => (cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell ?? "–")));
  const head = make("thead", {}, line("th")(headings));
  return make("table", {}, head, make("tbody", {}, ...rows.map(line("td"))));
}

// Leaves alone what has not changed, so that a refresh keeps selections and open logs.
const shown = new WeakMap();
export function update(parent, sections) {
  for (const section of sections) {
    const old = parent.querySelector(`#${section.id}`);
    shown.set(section, section.outerHTML);
    if (!old) parent.append(section);
    else if (shown.get(old) !== shown.get(section)) old.replaceWith(section);
  }
}
