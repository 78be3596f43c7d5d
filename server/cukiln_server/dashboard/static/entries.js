import { call, get, getIfAble } from "./api.js";
import { action, card, entryLink, link, make, pre, quiet, table, update, wide } from "./elements.js";
import { duration, moment, number, size } from "./formats.js";

export async function entries(query) {
  const text = query.get("text") ?? "";
  const found = await get(`dashboard/entries?${query}`);
  const rows = found.entries.map((row) => [
    entryLink(row.key, row.kernel), row.route, row.target, row.mode, size(row.cubin_bytes),
    duration(row.seconds), moment(row.created_at),
  ]);
  const headings = ["Kernel", "Route", "Target", "Mode", "Cubin", "Time", "Made"];
  const list = table(headings, rows, text ? "No entry matches." : "No entries yet.");
  const older = found.next ? link(`#/entries?${new URLSearchParams({ text, offset: found.next })}`, "Older") : "";
  return (main) => update(main, [searchBox(text), wide("entries", "Entries", list, older)]);
}

function searchBox(value) {
  const placeholder = "Kernel, key, target, mode or route";
  const input = make("input", { type: "search", value, placeholder, ariaLabel: "Search", maxLength: 500 });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = `#/entries?${new URLSearchParams({ text: input.value.trim() })}`;
  };
  return wide("search", "Search", make("form", { onsubmit }, input, make("button", {}, "Search")));
}

export async function entry(key) {
  const found = await get(`dashboard/entries/${key}`);
  const { contents } = found;
  const checks = (contents?.checks ?? []).map((row) => [row.discharged, row.hoisted, row.in_place, row.unchecked]);
  const uses = found.uses.map((use) => [use.job || "(none)", number(use.count), moment(use.last_used_at)]);
  const absent = (text) => (contents ? text : "The cache no longer holds this entry.");
  return (main) => update(main, [
    wide("facts", found.kernel || "(unnamed)", facts(found), download(found)),
    card("checks", "Checks", table(["Discharged", "Hoisted", "In place", "Unchecked"], checks, absent("Not a checked kernel."))),
    card("uses", "Uses", table(["Job", "Count", "Last"], uses, "Never asked for by this key.")),
    card("log", "Compiler's log", contents?.log ? pre(contents.log) : quiet(absent("Empty."))),
    history(found), source(found),
  ]);
}

function facts({ contents, ...found }) {
  const loaded = contents?.load_check;
  const rows = [
    ["Key", found.key], ["Route", found.route], ["Target", found.target], ["Mode", found.mode],
    ["Compiler", found.assembler], ["Flags", contents?.flags.join(" ")],
    ["Hints", found.hints && hints(found.hints)], ["Registers", contents?.registers],
    ["Load check", loaded && `passed on ${loaded.gpu}`],
    ...Object.entries(loaded?.functions ?? {}).map(([name, usage]) => [`Shared memory of ${name}`, size(usage.shared_bytes)]),
    ["Cubin", size(found.cubin_bytes)], ["Bytecode", contents?.bytecode_bytes && size(contents.bytecode_bytes)],
    ["Stored", contents && size(contents.stored_bytes)], ["SHA-256", found.cubin_sha256],
  ];
  return table([], rows);
}

// Hints are a tagged record, in which most members are unset.
function hints(tagged) {
  const members = Object.entries(tagged.record?.[1] ?? tagged).filter(([, value]) => value !== null);
  return members.map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(", ");
}

function download({ key, contents, cubin_bytes }) {
  if (!contents || !cubin_bytes) return "";
  // A plain link could not carry the token.
  return action("Download the cubin", async () => {
    const href = URL.createObjectURL(await (await call(`dashboard/entries/${key}/cubin`)).blob());
    make("a", { href, download: `${key.slice(0, 12)}.cubin` }).click();
    URL.revokeObjectURL(href);
  });
}

function history({ runs, misses }) {
  const ran = (run) => `${run.stage} ${run.failure === null ? "ran" : "failed"} in ${duration(run.seconds)} on ${run.worker}`;
  const events = [...runs.map((run) => [run.ended_at, ran(run)]), ...misses.map((miss) => [miss.created_at, `missed: ${miss.reason}`])];
  const rows = events.sort((a, b) => b[0] - a[0]).map(([at, what]) => [moment(at), what]);
  return wide("history", "History", table(["When", "What"], rows, "Nothing is on record."));
}

function source({ key, route }) {
  if (route === "bytecode") return wide("source", "Source", quiet("This request brought only bytecode."));
  const textOf = (request) => request.source ?? request.functions.map((part) => part.text).join("\n\n");
  const show = async (button) => {
    const request = await getIfAble(`requests/${key}`);
    button.replaceWith(request ? pre(textOf(request)) : quiet("Source needs an admin's token."));
  };
  return wide("source", "Source", action("Show the source", show));
}
