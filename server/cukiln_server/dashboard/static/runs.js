// The list of runs, and the page of one.
import { here, to } from "./address.js";
import { get } from "./api.js";
import { badge, diff, filterLink, half, link, make, paged, pageOf, prose, quiet, quoted, table, tiles, wide } from "./elements.js";
import { counted, duration, facetValue, moment, number, OUTCOMES, percent } from "./formats.js";
import { chip } from "./toolbar.js";

const SWEEPS = {
  shared: "Took a shared result, and saved", recorded: "Measured and recorded, in",
  not_recorded: "Measured and not recorded, in", off: "Measured with sharing off, in",
};

const kernelsOf = (run) => Object.keys(OUTCOMES).reduce((total, outcome) => total + run[outcome], 0);
const hitRate = (run) => percent(kernelsOf(run) ? (run.hit + run.local_hit) / kernelsOf(run) : null);
const outcomeBadge = (outcome) => badge(outcome, OUTCOMES[outcome]);
const ending = (run) => (run.status ? badge("bad", `exit ${run.status}`) : badge("good", "exit 0"));

export async function runs() {
  const { query } = here();
  const page = await get("runs", query);
  const chips = ["outcome", "reason"].filter((name) => query.has(name)).map((name) => chip(`With: ${query.get(name)}`, { [name]: null }));
  return [wide("runs", "Runs", ...chips, paged(page, runTable(page)))];
}

export function runTable(page) {
  const figure = (of) => (run) => link(to(`runs/${run.id}`), of(run));
  return table(page.rows, {
    Program: (run) => prose(link(to(`runs/${run.id}`), run.program)), Job: (run) => filterLink("job", run.job),
    Kernels: figure((run) => number(kernelsOf(run))), "Hit rate": figure(hitRate),
    Waited: figure((run) => duration(run.waited)), Saved: figure((run) => duration(run.saved)),
    Status: ending, Started: (run) => moment(run.started_at),
  }, "No such run in this period. A program is listed here if it was started with cukiln run.", (run) => run.id);
}

export async function run({ may }, id) {
  const found = await get(`runs/${id}`);
  const { query } = here();
  const only = (outcome) => to(`runs/${id}`, { outcome });
  const kernel = (each) => prose(link(each.key && each.outcome !== "fallback" && to(`entries/${each.key}`), facetValue("kernel", each.kernel)));
  const compiles = found.compiles.sort((a, b) => a.at - b.at);
  const isMiss = (each) => each.reason || !["hit", "local_hit"].includes(each.outcome);
  const missed = pageOf(compiles.filter(isMiss), query.get("misses"));
  const shown = pageOf(compiles.filter((each) => each.outcome === (query.get("outcome") ?? each.outcome)), query.get("page"));
  const job = link(may.browse && to("runs", { job: found.job, period: "all", until: null }), facetValue("job", found.job));
  return [
    wide("run", found.program, quiet(ending(found), " Job ", job, ` · started ${moment(found.started_at)} · ran for ${duration(found.seconds)}`), tiles([
      ["Hit rate", hitRate(found)], ["Waited for compiles", duration(found.waited)], ["Compile time saved", duration(found.saved)],
      ...Object.entries(OUTCOMES).map(([outcome, name]) => [name, number(found[outcome]), found[outcome] > 0 && only(outcome)]),
    ])),
    previous(found), tuning(found.tuning),
    wide("run-misses", "Misses and fallbacks", paged(missed, table(missed.rows, {
      Kernel: kernel, Outcome: (each) => outcomeBadge(each.outcome), Why: (each) => why(each, may), Waited: (each) => duration(each.waited),
    }, "Every kernel was a hit."), "misses")),
    wide("timeline", "Timeline", query.has("outcome") && chip(`Only: ${query.get("outcome")}`, { outcome: null }),
      kernelsOf(found) > compiles.length && quiet(`${counted(kernelsOf(found) - compiles.length, "more kernel")} did not fit in the record. Hits are left out first.`),
      paged(shown, table(shown.rows, {
        Kernel: kernel, Outcome: (each) => outcomeBadge(each.outcome), Target: (each) => each.target || null, Mode: (each) => each.mode || null,
        At: (each) => duration(each.at), Waited: (each) => duration(each.waited), [`0 to ${duration(found.seconds)}`]: (each) => span(each, found.seconds),
      }, "No such kernel."))),
  ];
}

function why({ outcome, reason, why, diff: lines }, may) {
  const usual = { joined: "another request was already compiling it", compiled: may.explain ? "no reason is on record" : "reasons need a token that may compile" };
  return prose(...quoted([why ?? usual[outcome], reason].filter(Boolean).join("; ")), lines?.length > 0 && diff(lines));
}

function span({ at, waited, outcome }, seconds) {
  const share = (part) => `${Math.min(100, (100 * part) / (seconds || 1))}%`;
  return make("div", { className: "track" }, make("div", { className: outcome, style: `margin-left: ${share(at)}; width: ${share(waited)}` }));
}

function previous(found) {
  const before = found.previous;
  if (!before) return half("previous", "Since the previous run", quiet("This is the first run on record."));
  const changes = pageOf(before.changes, here().query.get("changes"), 20);
  const figures = `: hit rate ${hitRate(before)} → ${hitRate(found)}, waited ${duration(before.waited)} → ${duration(found.waited)}`;
  return half("previous", "Since the previous run", quiet(link(to(`runs/${before.id}`), `${before.program}, ${moment(before.started_at)}`), figures),
    paged(changes, table(changes.rows, { Kernel: (each) => prose(facetValue("kernel", each.kernel)), Change: (each) => prose(each.change) }, "It used the same kernels."), "changes"));
}

const tuning = (sweeps) => half("tuning", "Tuning", table(Object.entries(sweeps), {
  Sweeps: ([, total]) => number(total.sweeps), Outcome: ([outcome, total]) => prose(`${SWEEPS[outcome]} ${duration(total.seconds)}`),
}, "It ran no autotuning sweep."));
