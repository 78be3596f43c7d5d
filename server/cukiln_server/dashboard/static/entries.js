// The list of entries, and the page of one.
import { changed, here, orNoMatch, to } from "./address.js";
import { call, get } from "./api.js";
import { action, badge, card, filterLink, link, make, paged, pre, prose, quiet, quoted, table, wide } from "./elements.js";
import { duration, facetValue, moment, number, size } from "./formats.js";
import { ownChips } from "./toolbar.js";

export async function entries(_, __, whenDrawn) {
  const { query } = here();
  const [page, text] = [await get("entries", query), query.get("text") ?? ""];
  whenDrawn(() => showSearch(text));
  const rows = table(page.rows, {
    Kernel: (row) => prose(link(to(`entries/${row.key}`), facetValue("kernel", row.kernel)), " ", purged(row)),
    Specialization: ({ facts }) => prose(...Object.entries(facts).filter(([, words]) => words).map(([heading, words]) => make("div", { title: heading }, words))),
    Frontend: (row) => filterLink("route", row.route), Target: (row) => filterLink("target", row.target), Mode: (row) => filterLink("mode", row.mode),
    Size: (row) => size(row.cubin_bytes), Made: (row) => moment(row.created_at), "Written by": (row) => writers(row, changed),
  }, text ? "No entry matches." : orNoMatch("No entry was made in this period."), (row) => row.key);
  return [wide("entries", text ? "Entries of any time that match" : "Entries made in this period", searchBox(), ...ownChips({ writer: "Written by" }), paged(page, rows))];
}

// A kernel that took two stages has a writer for each.
function writers({ writer: first, last_writer: last }, address) {
  const named = (writer) => link(writer && address({ writer }), writer ?? "a worker");
  return first === last ? prose(named(last)) : prose(named(last), "; its frontend by ", named(first));
}

const purged = ({ purged_at }) => purged_at && badge("bad", `purged ${moment(purged_at)}`);

// The box outlives a search, so that it keeps the focus. A refresh must not undo what is being typed.
function showSearch(text) {
  const input = document.querySelector("#entries input");
  if (input.shownText !== text) input.value = input.shownText = text;
}

function searchBox() {
  const placeholder = "Kernel, key, compiler, target or mode";
  const input = make("input", { type: "search", name: "text", placeholder, ariaLabel: "Search", maxLength: 500 });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = changed({ text: event.target.elements.text.value.trim() || null });
  };
  return make("form", { onsubmit }, input, make("button", {}, "Search"));
}

export async function entry(health, start) {
  const found = await get(`entries/${start}`);
  const { contents } = found;
  const absent = (text) => (contents ? text : "The cache no longer holds this entry.");
  const noChecks = contents?.checks ? "Not a checked kernel." : "Only an entry made from cuTile source records checks.";
  const checks = { Discharged: "discharged", Hoisted: "hoisted", "In place": "in_place", Unchecked: "unchecked" };
  return [
    wide("facts", facetValue("kernel", found.kernel), purged(found), facts(found, health), ...downloads(found)),
    ["source", "bytecode"].includes(found.route) && card("checks", "Checks", table(contents?.checks ?? [],
      Object.fromEntries(Object.entries(checks).map(([heading, name]) => [heading, (row) => row[name]])), absent(noChecks))),
    card("uses", "Uses", table(found.uses, {
      Job: (use) => filterLink("job", use.job, (filter) => to("runs", filter)), Count: (use) => number(use.count), Last: (use) => moment(use.last_used_at),
    }, "Never asked for by this key."), leftOut(found, "uses")),
    card("log", "Compiler's log", contents?.log ? pre(contents.log) : quiet(absent("Empty."))),
    history(found), source(found),
  ];
}

const leftOut = (found, ...lists) => lists.some((name) => found[name].length === found.most_listed) && quiet("Older ones are left out.");

function facts({ contents, ...found }, { toolchains }) {
  const loaded = contents?.load_check;
  const overview = (filter) => to("", filter);
  const rows = [
    ["Key", found.key], ["Frontend", filterLink("route", found.route, overview)],
    ["Target", filterLink("target", found.target, overview)], ["Mode", filterLink("mode", found.mode, overview)],
    ["Written by", writers(contents ?? found, (filter) => to("entries", filter))], ...Object.entries(found.facts), ["Compiler", facetValue("toolchain", found.assembler, toolchains, found.route)],
    ["Flags", contents?.flags.join(" ")], ["Registers", contents?.registers], ["Load check", loaded && `passed on ${loaded.gpu}`],
    ...Object.entries(loaded?.functions ?? {}).map(([name, usage]) => ["Shared memory", `${size(usage.shared_bytes)} in ${name}`]),
    ["Size", size(found.cubin_bytes)], ["Bytecode", contents?.bytecode_bytes && size(contents.bytecode_bytes)],
    ["Stored", contents && size(contents.stored_bytes)], ["SHA-256", found.cubin_sha256],
    ...found.made_from.map(({ key }) => ["Made from", link(to(`entries/${key}`), key.slice(0, 12))]),
    ["Assembled as", found.bytecode_key !== found.key && link(to(`entries/${found.bytecode_key}`), found.bytecode_key.slice(0, 12))],
  ];
  return make("dl", { className: "facts" }, ...rows.filter(([, value]) => value).flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]));
}

function downloads({ key, contents }) {
  // A plain link could not carry the token.
  return (contents?.outputs ?? []).map((name) => action(`Download the ${name}`, async () => {
    const href = URL.createObjectURL(await (await call(`entries/${key}/outputs/${name}`)).blob());
    make("a", { href, download: `${key.slice(0, 12)}.${name}` }).click();
    URL.revokeObjectURL(href);
  }));
}

function history(found) {
  const ran = (run) => `${run.stage} ${run.failure === null ? "ran" : "failed"} in ${duration(run.seconds)} on ${/^(owner$|token )/.test(run.worker) ? `a client of ${run.worker}` : run.worker}`;
  const events = [...found.runs.map((run) => [run.ended_at, ran(run)]), ...found.misses.map((miss) => [miss.created_at, `${miss.outcome === "compiled" ? "missed" : miss.outcome}: ${miss.reason}`])];
  const rows = table(events.sort((a, b) => b[0] - a[0]), { When: ([at]) => moment(at), What: ([, what]) => prose(...quoted(what)) }, "Nothing is on record.");
  return wide("history", "History", rows, leftOut(found, "runs", "misses"));
}

function source({ source_key, has_source }) {
  const show = async (button) => {
    const { texts } = await get(`entries/${source_key}/source`);
    button.replaceWith(...texts.flatMap(([name, text]) => [make("h3", {}, name), pre(text)]));
  };
  return wide("source", "Source", has_source ? action("Show the source", show) : quiet("This request brought only bytecode."));
}
