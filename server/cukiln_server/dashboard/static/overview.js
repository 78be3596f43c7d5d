import { get, getIfAble } from "./api.js";
import { drawSeries } from "./chart.js";
import { card, entryLink, link, make, pre, quiet, searchLink, table, update, wide } from "./elements.js";
import { duration, moment, number, percent, size, sum } from "./formats.js";

const NO_REQUESTS = "No requests yet.";
const FOR_OPERATORS = "This needs an admin's token.";

export async function overview(query) {
  const period = query.get("period") ?? "hour";
  const [data, failed, missed] = await Promise.all([
    get(`dashboard/overview?${new URLSearchParams({ period })}`),
    getIfAble("dashboard/failures"),
    getIfAble("misses?limit=10"),
  ]);
  return (main) => {
    update(main, [
      headline(data), overTime(data.series, period),
      counts("outcomes", "Requests by outcome", sum(data.stats.outcomes) ? data.stats.outcomes : {}, NO_REQUESTS),
      latency(data.latency), costliest(data.costliest),
      ...Object.keys(FACETS).map((facet) => breakdown(facet, data)),
      counts("queue", "Jobs queued or running", data.jobs ?? {}, "The queue cannot be reached."),
      counts("misses", "Misses by reason", data.misses, "No misses."),
      counts("reasons", "Fallbacks and slow paths by reason", data.stats.reasons, "None left the fast path."),
      memory(data.memory), recentMisses(missed), workers(data.stats.workers), failures(failed),
    ]);
    const chart = main.querySelector("#chart");
    if (chart) drawSeries(chart, data.series);
  };
}

function headline({ stats, saved_seconds }) {
  const figures = [
    ["Hit rate", percent(stats.hit_rate)],
    ["Requests", number(sum(stats.outcomes))],
    ["Compile time saved", duration(saved_seconds)],
    ["Cubins", number(stats.cubins)],
    ["Failed runs", number(stats.failed_runs)],
    ["Workers", number(stats.workers.length)],
  ].map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value)));
  return wide("totals", "Totals", make("dl", { className: "figures" }, ...figures));
}

function overTime(series, period) {
  const choices = ["hour", "day", "month"].map((name) =>
    name === period ? make("b", {}, name) : link(`#/?period=${name}`, name));
  const body = series.some((step) => step.hit_rate !== null)
    ? make("div", { id: "chart" })
    : quiet("No requests in this period. Start a program with `cukiln run`.");
  return wide("over-time", "Hit rate over time", make("nav", {}, "The last", ...choices), body);
}

function counts(id, title, byName, whenEmpty) {
  const sorted = Object.entries(byName).sort((a, b) => b[1] - a[1]);
  const rows = sorted.map(([name, count]) => [name.replaceAll("_", " "), number(count)]);
  return card(id, title, table(["", "Count"], rows, whenEmpty));
}

function latency(found) {
  const rows = found.map((row) => [row.outcome, number(row.requests), ...[row.p50, row.p90, row.p99].map(duration)]);
  return card("latency", "Latency at the server", table(["", "Count", "p50", "p90", "p99"], rows, NO_REQUESTS));
}

function costliest(kernels) {
  const rows = kernels.map((row) => [searchLink(row.kernel), number(row.entries), duration(row.seconds)]);
  return card("costliest", "Costliest kernels", table(["", "Entries", "Time"], rows, "Nothing is compiled yet."));
}

// What an empty value means in each.
const FACETS = { mode: "(unknown)", target: "(unknown)", route: "(unknown)", toolchain: "(unknown)", job: "(none)" };

function breakdown(facet, { breakdowns, releases }) {
  const name = (value) => (facet === "toolchain" ? `${releases[value] ?? ""} ${value.slice(0, 8)}`.trim() : value);
  const rows = breakdowns[facet].map((row) => [name(row.value) || FACETS[facet], number(row.requests), percent(row.hit_rate)]);
  return card(`by-${facet}`, `By ${facet}`, table(["", "Requests", "Hit rate"], rows, NO_REQUESTS));
}

function memory(found) {
  const rows = found && [[size(found.used_bytes), found.max_bytes ? size(found.max_bytes) : "none", number(found.evictions)]];
  return card("memory", "Cache memory", table(["Used", "Limit", "Evictions"], rows ?? [], "The cache cannot be reached."));
}

function recentMisses(missed) {
  const churn = (missed?.churn ?? []).map(({ kernel, constant, compiles }) =>
    make("p", {}, searchLink(kernel), ` was compiled ${compiles} times for changing values of `, make("code", {}, constant)));
  const rows = (missed?.misses ?? []).map((miss) => [entryLink(miss.key, miss.kernel), miss.reason, miss.job, moment(miss.created_at)]);
  const list = table(["Kernel", "Why", "Job", "When"], rows, missed ? "No misses." : "This needs a token that may compile.");
  return wide("recent-misses", "Recent misses", ...churn, list);
}

function workers(alive) {
  const rows = alive.map(({ name, slots, toolchain, gpus, missing_confinement: missing }) => [
    name, slots, toolchain.frontend || null, toolchain.assembler.slice(0, 8), gpus.join(", ") || "none",
    missing.length ? `lacks ${missing.join(", ")}` : "full",
  ]);
  const headings = ["Name", "Slots", "cuda-tile", "Assembler", "GPUs", "Confinement"];
  return wide("workers", "Workers", table(headings, rows, "No worker is alive. Start one with `cukiln worker`."));
}

function failures(failed) {
  const logs = (failed?.failures ?? []).map((run) => {
    const title = `${moment(run.ended_at)}: ${run.stage} on ${run.worker}, key ${run.key.slice(0, 12)}`;
    return make("details", {}, make("summary", {}, title), pre(run.failure));
  });
  return wide("failures", "Recent failures", ...(logs.length ? logs : [quiet(failed ? "No failures." : FOR_OPERATORS)]));
}
