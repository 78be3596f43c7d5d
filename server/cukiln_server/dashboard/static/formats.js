export const NOTHING = "–";
export const DAY = 86400;
export const OUTCOMES = { hit: "Hit", local_hit: "Local hit", joined: "Joined", compiled: "Compiled", fallback: "Fallback" };
export const OUTCOMES_AND_FAILED = { ...OUTCOMES, failed: "Failed" };
export const FRONTENDS = { source: "cuTile source", bytecode: "cuTile bytecode", nvrtc: "CUDA C++", triton: "Triton", "triton-source": "Triton source", cc: "nvcc, gcc or clang", inductor: "torch.compile", helion: "Helion" };

export const number = (value) => value.toLocaleString("en");
export const percent = (share) => (share === null ? NOTHING : `${(share * 100).toFixed(1)}%`);
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

const dated = (options) => (seconds) => {
  const date = new Date(seconds * 1000);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleString(undefined, { year, month: "short", day: "numeric", ...options });
};
export const moment = dated({ hour: "2-digit", minute: "2-digit", second: "2-digit" });
const [minute, utcDay] = [dated({ hour: "2-digit", minute: "2-digit" }), dated({ timeZone: "UTC" })];
// Statistics are summed by the UTC day, so a day cannot follow the reader's time zone.
export const stepName = (at, seconds) => (seconds === DAY ? `${utcDay(at)} UTC` : minute(at));

export function duration(seconds) {
  if (seconds === undefined) return NOTHING;
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// `route` names a toolchain that no worker has had, such as a C compiler.
export function facetValue(facet, value, toolchains = {}, route = "") {
  if (!value) return facet === "job" ? "(none)" : "(unknown)";
  if (facet === "toolchain") {
    const known = Object.keys(toolchains).find((identity) => identity.startsWith(value));
    return `${toolchains[known] ?? (route && facetValue("route", route))} ${value.slice(0, 8)}`.trim();
  }
  return facet === "route" && Object.hasOwn(FRONTENDS, value) ? FRONTENDS[value] : value;
}

// The reverse of `facetValue`, for what a reader has typed.
export function typedValue(facet, typed, toolchains) {
  if (typed === facetValue(facet, "")) return "";
  const isTyped = ([, shown]) => shown.toLowerCase() === typed.toLowerCase();
  if (facet === "route") return Object.entries(FRONTENDS).find(isTyped)?.[0] ?? typed;
  if (facet === "toolchain") return typed.match(/\b[0-9a-f]{8,64}$/)?.[0] ?? Object.entries(toolchains).find(isTyped)?.[0] ?? typed;
  return typed;
}
