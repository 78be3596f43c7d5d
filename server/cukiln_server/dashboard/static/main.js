// Chooses the page, and keeps it and the farm's health fresh.
import { here } from "./address.js";
import { get, token } from "./api.js";
import { link, quiet, wide } from "./elements.js";
import { entries, entry } from "./entries.js";
import { drawHeader } from "./header.js";
import { byFacet, failures, misses, tuning } from "./lists.js";
import { overview } from "./overview.js";
import { patch } from "./patch.js";
import { run, runs } from "./runs.js";
import { toolbar } from "./toolbar.js";

const REFRESH_MS = 3000;
const SLOW_MS = 1500;
// Each fetches its data and gives its sections. Those with `*` take the rest of the path.
const PAGES = new Map(Object.entries({ "": overview, runs, misses, failures, entries, tuning, "by/*": byFacet, "runs/*": run, "entries/*": entry }));
const [main, tools, signIn, signOut] = ["main", "#toolbar", "#sign-in", "#sign-out"].map((name) => document.querySelector(name));
let health = null;
let troubles = {}; // why the latest request of each loop failed
const slowLoops = new Set();
let drawn = {}; // the address and path of what is on the page, and when it was drawn

// Gives a function that starts the loop anew. A slow reply to an earlier start is dropped.
function loop(name, load) {
  let timer;
  let newest = 0;
  return async function refresh() {
    clearTimeout(timer);
    const turn = ++newest;
    const slow = setTimeout(() => turn === newest && slowLoops.add(name) && showState(), SLOW_MS);
    const [show, error] = await load().then((show) => [show], (error) => [null, error]);
    clearTimeout(slow);
    if (turn !== newest) return;
    slowLoops.delete(name);
    if (error?.status === 401) return lock(error.message);
    if (!signIn.hidden) return;
    troubles[name] = error?.message;
    show?.();
    showState();
    timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  };
}

const refreshHealth = loop("health", async () => {
  const found = await get("health");
  return () => {
    const isFirst = !health;
    health = found;
    if (isFirst) refreshPage();
  };
});

const refreshPage = loop("page", async () => {
  if (!health) return null;
  const [address, { path }] = [location.hash, here()];
  const [section, ...rest] = path.split("/");
  const page = PAGES.get(rest.length ? `${section}/*` : section) ?? (async () => refusal("There is no such page."));
  let afterwards;
  const sections = await page(health, encodeURIComponent(rest.join("/")), (work) => (afterwards = work))
    .catch((error) => ([400, 403, 404, 422].includes(error.status) ? refusal(error.message) : Promise.reject(error)));
  return () => {
    if (path !== drawn.path) clear();
    patch(tools, health.may.browse && ![run, entry].includes(page) ? toolbar(health) : []);
    patch(main, sections, address === drawn.address);
    if (address !== drawn.address) scrollToTheStart();
    drawn = { address, path, at: Date.now() / 1000 };
    afterwards?.();
  };
});

function scrollToTheStart() {
  const section = [...main.children].find(({ id }) => id === here().query.get("section"));
  if (section) section.scrollIntoView();
  else scrollTo(0, 0);
}

const refusal = (message) => [wide("refusal", "This cannot be shown", quiet(message), health.may.browse && link("#/", "Go to the overview"))];

function showState() {
  const trouble = troubles.health ?? troubles.page;
  if (troubles.page && location.hash !== drawn.address) clear(); // they are another view's figures
  main.classList.toggle("stale", Boolean(trouble) || (slowLoops.has("page") && location.hash !== drawn.address));
  drawHeader(troubles.health ? health && { ...health, problems: [] } : health, trouble, drawn.at, slowLoops.size > 0);
  signOut.hidden = !token.get();
}

function clear() {
  main.querySelectorAll(".chart").forEach((chart) => window.Plotly?.purge(chart));
  main.replaceChildren();
  drawn = {};
}

function lock(refused) {
  const trouble = token.get() && refused.split(";")[0]; // the rest is advice for a program
  token.forget();
  [health, troubles] = [null, {}];
  clear();
  patch(tools, []);
  if (signIn.hidden) drawHeader(null, trouble);
  [signIn.hidden, signOut.hidden] = [false, true];
}

signIn.onsubmit = (event) => {
  event.preventDefault();
  token.set(signIn.elements.token.value.trim());
  signIn.reset();
  signIn.hidden = true;
  refreshHealth();
};
signOut.onclick = () => {
  token.forget();
  location.reload(); // so that no reply in flight can draw
};
addEventListener("hashchange", () => health && refreshPage());
document.addEventListener("visibilitychange", () => document.hidden || !signIn.hidden || (refreshHealth(), refreshPage()));
refreshHealth();
