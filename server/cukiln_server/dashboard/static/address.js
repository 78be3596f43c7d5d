// All that the reader has chosen is in the address, so a link shows others the same.
export const FACETS = { job: "Job", kernel: "Kernel", route: "Frontend", target: "Target", mode: "Mode", toolchain: "Toolchain" };
const CARRIED = ["period", "until", ...Object.keys(FACETS)];
const NARROWING = [...Object.keys(FACETS), "kind", "outcome", "reason", "writer"];

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { path: path.replace(/\/$/, ""), query: new URLSearchParams(query) };
}

// Another page, with the same period and filters. A change to null removes that member.
export const to = (path, changes = {}) => address(path, (name) => CARRIED.includes(name), changes);

// This page, from the start of its list. A `section` among the changes is scrolled to.
export const changed = (changes) => address(here().path, (name) => !["page", "section"].includes(name), changes);

// What an empty list says, since "no requests" would be untrue of a server that only has none like these.
export const orNoMatch = (text) => (NARROWING.some((name) => here().query.has(name)) ? "Nothing matches these filters in this period." : text);

function address(path, isKept, changes) {
  const query = new URLSearchParams([...here().query].filter(([name]) => isKept(name)));
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) query.delete(name);
    else query.set(name, value);
  }
  return query.size ? `#/${path}?${query}` : `#/${path}`;
}
