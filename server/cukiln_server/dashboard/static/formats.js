export const number = (value) => value.toLocaleString("en");
export const percent = (share) => (share === null ? "–" : `${(share * 100).toFixed(1)}%`);
export const moment = (seconds) => new Date(seconds * 1000).toLocaleString();
export const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);

export function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}
