// The pages of misses, failures, and the values of one facet.
import { changed, FACETS, here, to } from "./address.js";
import { get } from "./api.js";
import { badge, choice, code, diff, filterLink, folded, link, make, paged, pre, prose, quoted, table, wide } from "./elements.js";
import { counted, duration, facetValue, moment, number, OUTCOMES, percent } from "./formats.js";
import { chip } from "./toolbar.js";

export const NO_REQUESTS = "No requests in this period.";

export async function misses() {
  const { query } = here();
  const page = await get("misses", query);
  const kind = query.has("kind") && chip(`Reason: ${query.get("kind")}`, { kind: null });
  return [wide("misses", "Misses", kind, ...churn(page), paged(page, missTable(page)))];
}

export const churn = (page) => page.churn.map(({ kernel, constant, compiles }) =>
  make("p", { className: "notice" }, link(to("misses", { kernel, kind: "constant" }), facetValue("kernel", kernel)),
    ` was compiled ${counted(compiles, "time")} for changing values of `, code(constant)));

export const missTable = (page) => table(page.rows, {
  Kernel: (miss) => filterLink("kernel", miss.kernel),
  Why: (miss) => prose(...quoted(miss.reason), miss.diff?.length > 0 && diff(miss.diff)),
  Job: (miss) => filterLink("job", miss.job),
  When: (miss) => moment(miss.created_at),
  ...(page.rows[0]?.key && { Entry: (miss) => link(to(`entries/${miss.key}`), miss.key.slice(0, 8)) }),
}, "No misses in this period.", (miss) => `${miss.created_at} ${miss.kernel}`);

export async function failures() {
  const page = await get("failures", here().query);
  return [wide("failures", "Failures", paged(page, failureTable(page)))];
}

export const failureTable = (page) => table(page.rows, {
  Kernel: (failure) => filterLink("kernel", failure.kernel),
  Log: (failure) => prose(folded(failure.log.trim().split("\n")[0].slice(0, 160), pre(failure.log))),
  Job: (failure) => filterLink("job", failure.job),
  Where: (failure) => prose(badge("", failure.stage), ` on ${failure.worker || "the client"}`),
  When: (failure) => moment(failure.created_at),
}, "No failures in this period.", (failure) => failure.id);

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
  return [wide("values", `By ${FACETS[facet].toLowerCase()}`, order, paged(page, table(page.rows, columns, NO_REQUESTS, (row) => row.value)))];
}

export const facetColumns = (facet, health) => ({
  [FACETS[facet]]: (row) => prose(link(to("", { [facet]: row.value }), facetValue(facet, row.value, health.toolchains))),
  Requests: (row) => link(listOf("requests", health, { [facet]: row.value }), number(row.requests)),
  "Hit rate": (row) => link(listOf("compiled", health, { [facet]: row.value }), percent(row.hit_rate)),
});

// The address of the list behind a figure.
export function listOf(figure, { may }, filters = {}) {
  if (figure === "compiled" && may.explain) return to("misses", filters);
  if (figure === "fallback") return to("runs", { ...filters, outcome: figure });
  const isOneKernel = "kernel" in filters || here().query.has("kernel");
  return to(isOneKernel ? "by/job" : "by/kernel", { ...filters, sort: figure });
}
