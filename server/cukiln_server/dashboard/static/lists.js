// The pages of misses, failures, tuning records, and the values of one facet.
import { changed, FACETS, here, orNoMatch, to } from "./address.js";
import { get } from "./api.js";
import { badge, choice, code, diff, failureLog, filterLink, link, make, outcomeBadge, paged, prose, quiet, quoted, table, wide } from "./elements.js";
import { counted, duration, facetValue, moment, number, OUTCOMES, percent } from "./formats.js";
import { ownChips } from "./toolbar.js";

export const noRequests = () => orNoMatch("No requests in this period.");

export async function misses() {
  const page = await get("misses", here().query);
  return [wide("misses", "Misses", ...ownChips({ kind: "Reason", outcome: "Outcome" }), ...churn(page), paged(page, missTable(page)))];
}

export const churn = (page) => page.churn.map(({ kernel, constant, compiles }) =>
  make("p", { className: "notice" }, link(to("misses", { kernel, kind: "constant" }), facetValue("kernel", kernel)),
    ` was compiled ${counted(compiles, "time")} for changing values of `, code(constant)));

export const missTable = (page) => table(page.rows, {
  Kernel: (miss) => filterLink("kernel", miss.kernel),
  Why: (miss) => prose(...quoted(miss.reason), miss.diff?.length > 0 && diff(miss.diff)),
  Job: (miss) => filterLink("job", miss.job),
  Outcome: (miss) => make("span", {}, outcomeBadge(miss.outcome), miss.count > 1 && ` ×${number(miss.count)}`),
  Frontend: (miss) => filterLink("route", miss.route),
  When: (miss) => moment(miss.created_at),
  ...(page.rows.some((miss) => miss.key) && { Entry: (miss) => (miss.key ? link(to(`entries/${miss.key}`), miss.key.slice(0, 8)) : null) }),
}, orNoMatch("No misses in this period."), (miss) => miss.id);

export async function failures() {
  const page = await get("failures", here().query);
  return [wide("failures", "Failures", paged(page, failureTable(page)))];
}

export const failureTable = (page) => table(page.rows, {
  Kernel: (failure) => filterLink("kernel", failure.kernel),
  Log: failureLog,
  Job: (failure) => filterLink("job", failure.job),
  Frontend: (failure) => filterLink("route", failure.route),
  Where: ({ stage, worker }) => (worker ? prose(badge("", stage), ` on ${worker}`) : "the client"),
  When: (failure) => moment(failure.created_at),
}, orNoMatch("No failures in this period."), (failure) => failure.id);

export async function tuning({ toolchains }) {
  const { query } = here();
  const page = await get("tuning", query);
  const records = table(page.rows, {
    Kernel: (record) => filterLink("kernel", record.kernel),
    Configs: ({ configs, failed }) => number(configs) + (failed ? `, ${number(failed)} failed` : ""),
    Best: (record) => `number ${record.best + 1}`, "Timing took": (record) => duration(record.seconds), Uses: (record) => number(record.uses ?? 0),
    Compiler: ({ compiler }) => link(changed({ toolchain: compiler }), facetValue("toolchain", compiler, toolchains)),
    Made: (record) => moment(record.created_at), Key: (record) => code(record.key.slice(0, 12)),
  }, orNoMatch("No sweep was recorded in this period. Programs record them under --share-tuning."), (record) => record.key);
  const ignored = ["route", "target", "mode"].some((facet) => query.has(facet)) && quiet("A record names no frontend, target or mode, so those filters do not apply.");
  return [wide("tuning", "Tuning records made in this period", ignored, paged(page, records),
    quiet("What torch.compile and Helion have tuned is under ", link(to("entries"), "Entries"), "."))];
}

export async function byFacet(health, facet) {
  const { query } = here();
  const page = await get(`by/${facet}`, query);
  const sorts = Object.entries({ requests: "Requests", ...OUTCOMES, saved: "Time saved", built: "Compile time" });
  const order = make("nav", { className: "choices", ariaLabel: "Sort by" },
    ...sorts.map(([sort, name]) => choice(changed({ sort }), name, sort === (query.get("sort") ?? "requests"))));
  const figure = (name, format) => (row) => link(listOf(name, health, { [facet]: row.value }), format(row[name]));
  const columns = {
    ...facetColumns(facet, health),
    ...Object.fromEntries(Object.entries(OUTCOMES).map(([outcome, name]) => [name, figure(outcome, number)])),
    "Time saved": figure("saved", duration), "Compile time": figure("built", duration),
  };
  return [wide("values", `By ${FACETS[facet].toLowerCase()}`, order, paged(page, table(page.rows, columns, noRequests(), (row) => row.value)))];
}

export const facetColumns = (facet, health) => ({
  [FACETS[facet]]: (row) => prose(link(to("", { [facet]: row.value }), facetValue(facet, row.value, health.toolchains, row.route))),
  Requests: (row) => link(listOf("requests", health, { [facet]: row.value }), number(row.requests)),
  "Hit rate": (row) => link(listOf("misses", health, { [facet]: row.value }), percent(row.hit_rate)),
});

// The address of the list behind a figure.
export function listOf(figure, { may }, filters = {}) {
  if (may.explain && figure === "misses") return to("misses", filters);
  if (may.explain && ["compiled", "joined", "fallback"].includes(figure)) return to("misses", { ...filters, outcome: figure });
  const isOneKernel = "kernel" in filters || here().query.has("kernel");
  return to(isOneKernel ? "by/job" : "by/kernel", { ...filters, sort: figure === "misses" ? "compiled" : figure });
}
