import { changed, FACETS, here, orNoMatch, to } from "./address.js";
import { get } from "./api.js";
import { chartArea, drawCharts, jobLegend, stepAddress, WAITS } from "./charts.js";
import { card, choice, excerpt, folded, half, link, make, prose, quiet, table, tiles, wide } from "./elements.js";
import { DAY, duration, facetValue, number, OUTCOMES, percent, size, stepName } from "./formats.js";
import { churn, facetColumns, failureTable, listOf, missTable, noRequests } from "./lists.js";
import { runTable } from "./runs.js";

export async function overview(health, _, whenDrawn) {
  const data = await get("overview", here().query);
  whenDrawn(() => data.totals.requests && drawCharts(data));
  const { misses, runs, failures } = data;
  return [
    headline(data, health), requestsOverTime(data), waitsOverTime(data),
    counts("outcomes", "Requests by outcome", "Outcome", Object.entries(OUTCOMES).map(([outcome, name]) =>
      [name, data.totals[outcome], listOf(outcome, health)])),
    counts("miss-kinds", "Misses by reason", "Kind", mostFirst(data.miss_kinds).map(([kind, count]) =>
      [kind, count, health.may.explain && to("misses", { kind })]), orNoMatch("No misses in this period.")),
    counts("reasons", "Fallbacks and slow paths", "Reason", mostFirst(data.reasons).map(([reason, count]) =>
      [reason, count, to("runs", { reason })]), orNoMatch("None left the fast path.")),
    ...Object.keys(FACETS).map((facet) => breakdown(facet, data.breakdowns[facet], health)),
    wide("runs", "Latest runs", excerpt(runs, runTable(runs), to("runs"))),
    misses && wide("misses", "Latest misses", ...churn(misses), excerpt(misses, missTable(misses), to("misses"))),
    failures.rows && wide("failures", "Latest failures", excerpt(failures, failureTable(failures), to("failures"))),
    data.uploaders && counts("uploaders", "Uploads by writer", "Writer", mostFirst(data.uploaders).map(([writer, count]) =>
      [writer, count, to("entries", { writer })]), orNoMatch("No client has uploaded in this period.")),
    latency(data.waits, health), storage(health), queue(health), workers(health),
  ];
}

function headline({ totals, runs, failures, is_widened, step_seconds }, health) {
  const count = (page) => (page.is_cut ? `${number(page.total - 1)}+` : number(page.total));
  return make("section", { id: "totals", className: "wide", ariaLabel: "Totals" }, tiles([
    ["Hit rate", percent(totals.hit_rate), listOf("misses", health)],
    ["Requests", number(totals.requests), listOf("requests", health)],
    ["Compile time saved", duration(totals.saved), listOf("saved", health)],
    ["Compile time spent", duration(totals.built), listOf("built", health)],
    ["Runs", count(runs), to("runs")],
    ["Failures", count(failures), health.may.operate && to("failures")],
  ]), is_widened && quiet(`Shorter steps are no longer kept for that time, so this is all of one ${step_seconds === DAY ? "UTC day" : "hour"}.`));
}

function requestsOverTime(data) {
  const splits = make("nav", { className: "choices corner", ariaLabel: "Split" },
    choice(changed({ split: null }), "By outcome", !data.jobs), choice(changed({ split: "job" }), "By job", data.jobs));
  const ofJob = ({ job, steps }) => [`Job ${facetValue("job", job)}`, ({ at }) => steps[at] && `${percent(steps[at].hit_rate)} of ${number(steps[at].requests)}`];
  const ofOutcome = ([outcome, name]) => [name, (step) => number(step[outcome])];
  const columns = {
    Requests: (step) => number(step.requests), "Hit rate": (step) => percent(step.hit_rate),
    ...Object.fromEntries(data.jobs?.map(ofJob) ?? Object.entries(OUTCOMES).map(ofOutcome)),
  };
  return half("over-time", `Requests and hit rate${zoneOf(data)}`, splits, data.jobs && jobLegend(data), ...chart("requests-chart", data, columns));
}

function waitsOverTime(data) {
  const columns = Object.entries(WAITS).map(([sort, name]) => [name, (step) => duration(step.waits[sort]?.p90)]);
  return half("waits", `Latency and queue wait, p90${zoneOf(data)}`, ...chart("waits-chart", data, Object.fromEntries(columns)));
}

const zoneOf = (data) => (data.step_seconds === DAY ? ", by UTC day" : "");

// With its values as a table, for the keyboard and for screen readers.
function chart(id, data, columns) {
  if (!data.totals.requests) return [quiet(orNoMatch("No requests in this period. Start a program with cukiln run."))];
  const When = (step) => link(stepAddress(step.at, data), stepName(step.at, data.step_seconds));
  const busy = data.series.filter((step) => step.requests);
  return [chartArea(id), folded("Values", table(busy, { When, ...columns }, "", (step) => step.at))];
}

const mostFirst = (byName) => Object.entries(byName).sort((a, b) => b[1] - a[1]);

const counts = (id, title, heading, rows, whenEmpty) => card(id, title, table(rows, {
  [heading]: ([name, , href]) => prose(link(href, name)), Count: ([, count, href]) => link(href, number(count)),
}, whenEmpty, ([name]) => name));

function breakdown(facet, page, health) {
  const rows = table(page.rows, facetColumns(facet, health), noRequests(), (row) => row.value);
  return card(`by-${facet}`, link(to(`by/${facet}`), `By ${FACETS[facet].toLowerCase()}`), excerpt(page, rows, to(`by/${facet}`)));
}

function latency(waits, health) {
  const ranks = ["p50", "p90", "p99"].map((rank) => [rank, (sort) => duration(waits[sort][rank])]);
  const Wait = (sort) => link(listOf(sort === "hit" ? sort : "compiled", health), WAITS[sort]);
  const sorts = Object.keys(WAITS).filter((sort) => waits[sort]);
  return card("latency", "Latency at the server", table(sorts, { Wait, ...Object.fromEntries(ranks) }, noRequests()));
}

function storage({ memory, store, may }) {
  const tiers = [["Redis", memory], ["Store", store]].filter(([, tier]) => tier);
  return card("storage", "Storage now", table(tiers, {
    Tier: ([name]) => link(may.operate && to("entries", { period: "all", until: null }), name),
    Used: ([, tier]) => size(tier.used_bytes), Limit: ([, tier]) => (tier.max_bytes ? size(tier.max_bytes) : "none"),
    Evictions: ([, tier]) => (tier === memory ? number(tier.evictions) : null),
  }, "The cache's Redis does not answer."));
}

const NO_QUEUE = "Unknown, since the queue's Redis does not answer.";

const queue = ({ jobs }) => card("queue", "Jobs queued or running now",
  table(Object.entries(jobs ?? {}), { Stage: ([stage]) => stage, Count: ([, count]) => number(count) }, NO_QUEUE));

const workers = (health) => wide("workers", "Workers now", table(health.jobs ? health.workers : [], {
  Name: (worker) => prose(worker.name), Slots: (worker) => worker.slots,
  Compilers: (worker) => prose(worker.compilers.join(", ")), GPUs: (worker) => worker.gpus.join(", ") || "none",
  Confinement: ({ missing_confinement: missing }) => prose(missing.length ? `lacks ${missing.join(", ")}` : "full"),
}, health.jobs ? "No worker is alive." : NO_QUEUE, (worker) => worker.name));
