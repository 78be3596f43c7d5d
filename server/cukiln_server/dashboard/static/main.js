import { token } from "./api.js";
import { entries, entry } from "./entries.js";
import { overview } from "./overview.js";

const REFRESH_MS = 3000;
const [main, problem, signIn, signOut] = ["main", "#problem", "#sign-in", "#sign-out"].map((name) => document.querySelector(name));
let timer;
let newest = 0;

// Each view fetches its data, and gives a function that draws it.
function load() {
  const [path, query] = location.hash.slice(1).split("?");
  const key = path.match(/^\/entries\/([0-9a-f]{64})$/)?.[1];
  return key ? entry(key) : (path === "/entries" ? entries : overview)(new URLSearchParams(query));
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++newest;
  const [draw, error] = await load().then((draw) => [draw], (error) => [null, error]);
  if (turn !== newest) return; // a slow reply must not draw over a later view
  const isLocked = error?.status === 401;
  signIn.hidden = !isLocked;
  problem.hidden = !error || (isLocked && !token.get());
  if (isLocked) {
    problem.textContent = "The token is unknown or revoked.";
    token.forget();
    clear();
  } else {
    if (error) problem.textContent = error.status ? error.message : "The server cannot be reached. Trying again.";
    timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  }
  signOut.hidden = !token.get();
  draw?.(main);
}

function clear() {
  main.querySelectorAll("#chart").forEach((chart) => Plotly.purge(chart));
  main.replaceChildren();
}

function start() {
  clear();
  refresh();
}

signIn.onsubmit = (event) => {
  event.preventDefault();
  token.set(signIn.elements.token.value.trim());
  signIn.reset();
  start();
};
signOut.onclick = () => {
  token.forget();
  start();
};
addEventListener("hashchange", start);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
start();
