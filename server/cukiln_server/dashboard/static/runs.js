// The list of runs, and the page of one.
import { here, orNoMatch, to } from "./address.js";
import { get } from "./api.js";
import { badge, diff, failureLog, filterLink, half, link, make, outcomeBadge, paged, pageOf, prose, quiet, quoted, table, tiles, wide } from "./elements.js";
import { counted, duration, facetValue, moment, number, OUTCOMES_AND_FAILED, percent } from "./formats.js";
import { chip, ownChips } from "./toolbar.js";

const SWEEPS = {
  shared: "Took a shared result, and saved", recorded: "Measured and recorded, in",
  not_recorded: "Measured and not recorded, in", off: "Measured with sharing off, in",
};
const SIGNALS = { 1: "SIGHUP", 2: "SIGINT", 3: "SIGQUIT", 4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV", 13: "SIGPIPE", 15: "SIGTERM" };
const KERNELS_A_PAGE = 20;

const kernelsOf = (run) => Object.keys(OUTCOMES_AND_FAILED).reduce((total, outcome) => total + run[outcome], 0);

function ending({ status }) {
  if (status < 0) return badge("bad", `killed by ${SIGNALS[-status] ?? `signal ${-status}`}`);
  return badge(status ? "bad" : "good", `exit ${status}`);
}

export async function runs() {
  const page = await get("runs", here().query);
  return [wide("runs", "Runs", ...ownChips({ outcome: "With", reason: "With" }), paged(page, runTable(page)))];
}

export function runTable(page) {
  const figure = (of) => (run) => link(to(`runs/${run.id}`), of(run));
  return table(page.rows, {
    Program: (run) => prose(link(to(`runs/${run.id}`), run.program)), Job: (run) => filterLink("job", run.job),
    Kernels: figure((run) => number(kernelsOf(run)) + (run.failed ? `, ${number(run.failed)} failed` : "")), "Hit rate": figure((run) => percent(run.hit_rate)),
    Waited: figure((run) => duration(run.waited)), Saved: figure((run) => duration(run.saved)),
    Status: ending, Started: (run) => moment(run.started_at),
  }, orNoMatch("No run in this period. A program is listed here if it was started with cukiln run."), (run) => run.id);
}

export async function run({ may }, id) {
  const found = await get(`runs/${id}`);
  found.compiles.sort((a, b) => a.at - b.at);
  const only = (outcome) => to(`runs/${id}`, { outcome, section: "timeline" });
  const job = link(may.browse && to("runs", { job: found.job, period: "all", until: null }), facetValue("job", found.job));
  return [
    wide("run", found.program, quiet(ending(found), " Job ", job, ` · started ${moment(found.started_at)} · ran for ${duration(found.seconds)}`), tiles([
      ["Waited", duration(found.waited)], ["Saved", duration(found.saved)], ["Hit rate", percent(found.hit_rate)],
      ...Object.entries(OUTCOMES_AND_FAILED).map(([outcome, name]) => [name, number(found[outcome]), found[outcome] > 0 && only(outcome)]),
    ])),
    found.failed > 0 && failures(found, may),
    // A run that an earlier release recorded has no totals.
    ...(found.compilers.length ? [half("compilers", "By compiler", totals(found.compilers, "Compiler")), advice(found), kernels(found)] : []),
    previous(found), tuning(found.tuning), misses(found, may), timeline(found),
  ];
}

const kernelLink = (each) => prose(link(each.key && to(`entries/${each.key}`), facetValue("kernel", each.kernel)));
const frontend = (each) => facetValue("route", each.route);

// A list among several on the page. Its id is also the address's name for the number of its page.
function pagedCard(id, title, rows, size, body, ...before) {
  const page = pageOf(rows, here().query.get(id), size);
  return wide(id, title, ...before, paged(page, body(page.rows), id, id));
}

const inWords = (outcomes) => Object.entries(OUTCOMES_AND_FAILED).filter(([outcome]) => outcomes[outcome])
  .map(([outcome, name]) => `${number(outcomes[outcome])} ${name.toLowerCase()}`).join(", ");

const totals = (rows, heading) => table(rows, {
  [heading]: (row) => prose(facetValue("kernel", row.name)), Waited: (row) => duration(row.waited), Saved: (row) => duration(row.saved),
  Outcomes: (row) => prose(inWords(row.outcomes)),
}, "It compiled none.");

const kernels = (found) => pagedCard("kernels", "By kernel, slowest first", found.kernels, KERNELS_A_PAGE, (rows) => totals(rows, "Kernel"));

function advice(found) {
  const hasMisses = found.compiled + found.joined > 0;
  return half("advice", "What would save more", table(found.advice, {
    Wait: (each) => duration(each.seconds ?? undefined), Cause: (each) => prose(...quoted(each.text)),
  }, hasMisses ? "No setting would. The misses below say what changed." : "Nothing that cuKiln can see."));
}

function failures({ compiles }, may) {
  const missing = may.operate ? "No log is on record." : "Logs quote source, so they need an admin token.";
  return pagedCard("run-failures", "Failures", compiles.filter((each) => each.outcome === "failed"), KERNELS_A_PAGE, (rows) => table(rows, {
    Kernel: kernelLink, Log: (each) => (each.log === undefined ? prose(missing) : failureLog(each)), Frontend: frontend,
    At: (each) => duration(each.at), Waited: (each) => duration(each.waited),
  }, "None fitted in the record."));
}

function misses(found, may) {
  const isMiss = (each) => each.reason || ["compiled", "joined", "fallback"].includes(each.outcome);
  const whenEmpty = found.failed ? "None, apart from the failures." : kernelsOf(found) ? "Every kernel was a hit." : "No kernel was served.";
  return pagedCard("run-misses", "Misses and fallbacks", found.compiles.filter(isMiss), undefined, (rows) => table(rows, {
    Kernel: kernelLink, Outcome: (each) => outcomeBadge(each.outcome), Why: (each) => why(each, may), Frontend: frontend, Waited: (each) => duration(each.waited),
  }, whenEmpty));
}

function why({ outcome, reason, why, diff: lines }, may) {
  const unknown = ["compiled", "joined"].includes(outcome) && (may.explain ? "no reason is on record" : "reasons need a token that may compile");
  return prose(...quoted([why ?? unknown, reason].filter(Boolean).join("; ")), lines?.length > 0 && diff(lines));
}

function timeline(found) {
  const [outcome, leftOut] = [here().query.get("outcome"), kernelsOf(found) - found.compiles.length];
  const body = (rows) => table(rows, {
    Kernel: kernelLink, Outcome: (each) => outcomeBadge(each.outcome), Target: (each) => each.target || null, Mode: (each) => each.mode || null,
    At: (each) => duration(each.at), Waited: (each) => duration(each.waited), [`0 to ${duration(found.seconds)}`]: (each) => span(each, found.seconds),
  }, leftOut ? "No such kernel fitted in the record." : outcome ? "No such kernel." : "No kernel was served.");
  return pagedCard("timeline", "Timeline", found.compiles.filter((each) => each.outcome === (outcome ?? each.outcome)), undefined, body,
    outcome && chip(`Only: ${outcome}`, { outcome: null, timeline: null, section: "timeline" }),
    leftOut > 0 && quiet(`${counted(leftOut, "more kernel")} did not fit in the record. Quick hits are left out first.`));
}

function span({ at, waited, outcome }, seconds) {
  const share = (part) => `${Math.min(100, (100 * part) / (seconds || 1))}%`;
  return make("div", { className: "track" }, make("div", { className: outcome, style: `margin-left: ${share(at)}; width: ${share(waited)}` }));
}

function previous(found) {
  const [before, title] = [found.previous, "Since the previous run"];
  if (!before) return half("previous", title, quiet("There is no earlier run to compare it with."));
  const figures = `: hit rate ${percent(before.hit_rate)} → ${percent(found.hit_rate)}, waited ${duration(before.waited)} → ${duration(found.waited)}`;
  const head = quiet(link(to(`runs/${before.id}`), `${before.program}, ${moment(before.started_at)}`), figures);
  if (!before.changes) return half("previous", title, head, quiet("One of the two has more kernels than its record holds, so their kernels are not compared."));
  const changes = pageOf(before.changes, here().query.get("changes"), KERNELS_A_PAGE);
  const rows = table(changes.rows, { Kernel: (each) => prose(facetValue("kernel", each.kernel)), Change: (each) => prose(each.change) }, "It used the same kernels.");
  return half("previous", title, head, paged(changes, rows, "changes", "previous"));
}

const tuning = (sweeps) => half("tuning", "Tuning", table(Object.entries(sweeps), {
  Sweeps: ([, total]) => number(total.sweeps), Outcome: ([outcome, total]) => prose(`${SWEEPS[outcome]} ${duration(total.seconds)}`),
}, "It ran no sweep of cuTile's or Triton's autotuner."));
