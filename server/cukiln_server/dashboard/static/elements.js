import { changed } from "./address.js";
import { facetValue, NOTHING, number, OUTCOMES_AND_FAILED } from "./formats.js";

// All data enters the page here, as text nodes. Nothing is parsed as HTML.
export function make(tag, { data, ...properties }, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.dataset, data);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export const quiet = (...parts) => make("p", { className: "quiet" }, ...parts);
export const pre = (text) => make("pre", { tabIndex: 0 }, text);
export const code = (text) => make("code", {}, text);
// The server's reasons put names in backticks.
export const quoted = (text) => text.split("`").map((part, at) => (at % 2 ? code(part) : part));
export const prose = (...parts) => make("div", { className: "prose" }, ...parts);
export const badge = (kind, text) => make("span", { className: `badge ${kind}` }, text);
export const folded = (title, ...body) => make("details", {}, make("summary", {}, title), ...body);
export const card = (id, title, ...body) => make("section", { id }, make("h2", {}, title), ...body);
export const half = (...parts) => Object.assign(card(...parts), { className: "half" });
export const wide = (...parts) => Object.assign(card(...parts), { className: "wide" });

// Only the text if `href` is false, for a page that this reader may not open.
export const link = (href, text) => (href ? make("a", { href }, text) : text);
export const choice = (href, text, isChosen) => make("a", { href, ariaCurrent: isChosen ? "true" : null }, text);
export const outcomeBadge = (outcome) => badge(outcome, OUTCOMES_AND_FAILED[outcome]);
export const failureLog = ({ headline, log }) => prose(folded(headline.slice(0, 160), pre(log)));

// A job's label wraps, since long ones often differ only at their ends.
export function filterLink(facet, value, address = changed) {
  const made = link(address({ [facet]: value }), facetValue(facet, value));
  return facet === "job" ? prose(made) : made;
}

export function tiles(figures) {
  const tile = ([name, value, href]) => make("div", {}, make("dt", {}, name), make("dd", {}, link(href, value)));
  return make("dl", { className: "tiles" }, ...figures.map(tile));
}

// A button for work that can fail, and the line below it that says why.
export function action(label, work) {
  const note = quiet();
  const onclick = ({ target }) =>
    work(target).then(() => note.replaceChildren(), (error) => note.replaceChildren(error.message));
  return make("div", { data: { keep: "" } }, make("button", { onclick }, label), note);
}

// `columns` has a function of the row under each heading. On a phone, each cell shows its heading.
export function table(rows, columns, whenEmpty, keyOf) {
  if (!rows.length) return quiet(whenEmpty);
  const cells = Object.entries(columns);
  const line = (row) => make("tr", { data: keyOf && { key: keyOf(row) } },
    ...cells.map(([heading, of]) => make("td", { data: { heading } }, of(row) ?? NOTHING)));
  const head = make("thead", {}, make("tr", {}, ...cells.map(([heading]) => make("th", {}, heading))));
  const whole = make("table", { className: cells.length > 4 ? "stacks" : "" }, head, make("tbody", {}, ...rows.map(line)));
  return make("div", { className: "scrolls" }, whole);
}

export function diff(lines) {
  const kinds = { "+": "added", "-": "removed" };
  const marked = lines.map((line) => make("span", { className: kinds[line[0]] ?? "" }, `${line}\n`));
  return folded("Changed lines", make("pre", { className: "diff", tabIndex: 0 }, ...marked));
}

export function pageOf(rows, number, size = 100) {
  const offset = (Math.max(1, Number.parseInt(number, 10) || 1) - 1) * size;
  return { rows: rows.slice(offset, offset + size), total: rows.length, offset, size };
}

const totalOf = (page) => (page.is_cut ? `over ${number(page.total - 1)}` : number(page.total));

// One page of a list. `member` is what the address calls its number, and `section` where it is.
export function paged(page, body, member = "page", section = null) {
  const { rows, total, offset, size } = page;
  const turn = (text, number) => link(changed({ [member]: number, section }), text);
  if (total && !rows.length) {
    return quiet(`This page is past the end. The list has ${totalOf(page)}. `, turn("Go to its last page", Math.ceil(total / size)));
  }
  const turns = total > size && make("nav", { className: "quiet" },
    `${number(offset + 1)}–${number(offset + rows.length)} of ${totalOf(page)}`,
    offset > 0 && turn("Previous", offset / size), offset + size < total && turn("Next", offset / size + 2));
  return list(page, body, turns);
}

// The start of a list, and the way to the rest.
export const excerpt = (page, body, href) =>
  list(page, body, page.total > page.rows.length && quiet(`${page.rows.length} of ${totalOf(page)}. `, link(href, "See all")));

const list = (page, ...body) => make("div", { className: "list", data: { total: page.total } }, ...body);
