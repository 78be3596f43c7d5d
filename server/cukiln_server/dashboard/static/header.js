// What stays in view at any scroll: the pages, and whatever is wrong.
import { here, to } from "./address.js";
import { badge, choice, code, make } from "./elements.js";
import { counted, moment } from "./formats.js";
import { patch } from "./patch.js";

const PAGES = [
  ["", "Overview", "browse"], ["runs", "Runs", "browse"], ["misses", "Misses", "explain"],
  ["failures", "Failures", "operate"], ["entries", "Entries", "operate"], ["tuning", "Tuning", "operate"],
];
const [pages, state, problems] = ["pages", "state", "problems"].map((id) => document.getElementById(id));

// `trouble` is the page's own: why its figures, drawn at `drawnAt`, could not be renewed.
export function drawHeader(health, trouble, drawnAt, isWaiting) {
  const section = here().path.split("/")[0];
  const open = PAGES.filter(([, , right]) => health?.may[right]);
  patch(pages, open.map(([path, name]) => choice(to(path), name, path === section)));
  const own = trouble ? [{ text: drawnAt ? `${trouble} These figures are from ${moment(drawnAt)}.` : trouble, is_fault: true }] : [];
  const all = [...own, ...(health?.problems ?? [])];
  patch(problems, all.map(({ text, command, is_fault }) =>
    make("p", { className: is_fault ? "fault" : "notice" }, text, command && " ", command && code(command))));
  const faults = all.filter((each) => each.is_fault).length;
  const known = health && (faults ? badge("bad", counted(faults, "problem")) : badge("good", `Healthy · ${counted(health.workers.length, "worker")}`));
  patch(state, [isWaiting && !trouble ? badge("notice", "Waiting for the server…") : known]);
}
