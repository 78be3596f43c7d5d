import { changed, to } from "./address.js";
import { link, make } from "./elements.js";
import { counted, DAY, duration, facetValue, OUTCOMES } from "./formats.js";
import { stepAt } from "./toolbar.js";

export const WAITS = { hit: "Hit", compile: "Compile", queue: "Queue wait" };
const TICK_SECONDS = [0.0001, 0.001, 0.01, 0.1, 1, 10, 100];
const BAR_SHARE = 0.8; // of its step's width
const SYMBOLS = Object.entries({ circle: "●", square: "■", diamond: "◆", "triangle-up": "▲", "triangle-down": "▼", cross: "✚", star: "★" });
let loading;

export const chartArea = (id) => make("div", { id, className: "chart", data: { keep: "" } });

// Plotly is large, so the figures do not wait for it.
function plotly() {
  loading ??= new Promise((onload, onerror) => document.head.append(make("script", { src: "static/plotly.min.js", onload, onerror })))
    .then(() => window.Plotly, () => null);
  return loading;
}

export async function drawCharts(data) {
  const Plotly = await plotly();
  for (const [id, plot] of [["requests-chart", data.jobs ? byJob : byOutcome], ["waits-chart", waits]]) {
    const area = document.getElementById(id);
    if (area && Plotly) draw(Plotly, area, data, plot);
    else if (area) area.textContent = "The chart's script did not load. Open the values below, or reload the page.";
  }
}

function draw(Plotly, area, data, plot) {
  const style = getComputedStyle(area);
  const color = (name) => style.getPropertyValue(`--${name}`);
  const { series, step_seconds: step } = data;
  const times = series.map(({ at }) => (step === DAY ? at : onLocalClock(at)));
  const [start, end] = [times[0] - step / 2, times.at(-1) + step / 2];
  const { traces, axes, ...own } = plot(data, color);
  // A finger leaves its tooltip behind, and a hidden line would stay hidden in another view.
  if (area.address !== location.hash) Plotly.purge(area);
  area.address = location.hash;
  const layout = {
    height: 250, margin: { t: 5, r: 5, b: 5, l: 5 }, hovermode: "x unified", barmode: "stack", clickanywhere: true,
    paper_bgcolor: color("card"), plot_bgcolor: color("card"), font: { color: color("quiet"), family: style.fontFamily },
    showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" }, uirevision: "kept",
    xaxis: { fixedrange: true, automargin: true, showgrid: false, type: "date", range: [start, end].map(axisDate) }, ...own,
  };
  for (const [name, axis] of Object.entries(axes)) {
    layout[name] = { fixedrange: true, automargin: true, gridcolor: color("rule"), zerolinecolor: color("rule"), ...axis };
  }
  const shared = { x: times.map(axisDate), width: BAR_SHARE * step * 1000 };
  Plotly.react(area, traces.map((trace) => ({ ...shared, ...trace })), layout, { displayModeBar: false, responsive: true });
  // Set at once, since drawings can finish out of order.
  area.removeAllListeners("plotly_click");
  // By position, since Plotly forgets the point under the mouse in a quick click or a redraw.
  area.on("plotly_click", ({ event }) => {
    const { left, width } = event.target.getBoundingClientRect();
    const clicked = start + ((event.clientX - left) / width) * (end - start);
    const distances = times.map((time) => Math.abs(time - clicked));
    location.hash = stepAddress(series[distances.indexOf(Math.min(...distances))].at, data);
  });
}

// Plotly's dates have no time zone.
const onLocalClock = (at) => at - 60 * new Date(at * 1000).getTimezoneOffset();
const axisDate = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19);

// A step opens as a period of its own, and a period of one step as a list.
export const stepAddress = (at, { series, step_seconds }) =>
  series.length > 1 ? changed(stepAt(at, step_seconds)) : to("by/kernel");

const line = (name, y, color) => ({ name, y, mode: "lines+markers", line: { color, width: 2 }, marker: { size: 5 }, cliponaxis: false, connectgaps: true });
const bars = (name, y, color) => ({ name, y, type: "bar", marker: { color } });
const RATE_AXES = {
  yaxis: { showgrid: false, side: "right", rangemode: "tozero" },
  yaxis2: { overlaying: "y", side: "left", range: [0, 1.03], tickmode: "linear", dtick: 0.25, tickformat: ".0%" },
};

function byOutcome({ series }, color) {
  const stacked = Object.entries(OUTCOMES).map(([outcome, name]) => bars(name, series.map((step) => step[outcome]), color(outcome)));
  const rate = { ...line("Hit rate", series.map((step) => step.hit_rate), color("ink")), yaxis: "y2" };
  return { traces: [...stacked, rate], axes: RATE_AXES };
}

// From the label alone, so that a job looks the same in every period.
function styleOf(job) {
  const hash = [...job].reduce((sum, letter) => Math.imul(sum ^ letter.codePointAt(0), 16777619), 2166136261) >>> 0;
  const [symbol, glyph] = SYMBOLS[hash % SYMBOLS.length];
  return { symbol, glyph, color: `hsl(${Math.round(((hash % 1009) * 137.5) % 360)}, 60%, ${[40, 52, 64][hash % 3]}%)` };
}

// Plotly's own legend would hide a job on a click, and cut its label short.
export function jobLegend({ jobs, breakdowns }) {
  const entry = ({ job }) => link(changed({ job }), make("span", {},
    make("span", { style: `color: ${styleOf(job).color}`, ariaHidden: "true" }, `${styleOf(job).glyph} `), facetValue("job", job)));
  const others = breakdowns.job.total - jobs.length;
  return make("nav", { className: "legend", ariaLabel: "Jobs" }, ...jobs.map(entry), others > 0 && link(to("by/job"), counted(others, "other job")));
}

function byJob({ series, jobs }, color) {
  const traces = jobs.flatMap(({ job, steps }) => {
    const [name, style] = [asText(facetValue("job", job)), styleOf(job)];
    const rate = line(`${name} hit rate`, series.map(({ at }) => steps[at]?.hit_rate ?? null), style.color);
    return [
      { ...bars(name, series.map(({ at }) => steps[at]?.requests ?? 0), style.color), opacity: 0.55 },
      { ...rate, yaxis: "y2", marker: { size: 7, symbol: style.symbol } },
    ];
  });
  const rest = series.map(({ at, requests }) => jobs.reduce((left, { steps }) => left - (steps[at]?.requests ?? 0), requests));
  const all = rest.some(Boolean) ? [...traces, bars("Other jobs", rest, color("rule"))] : traces;
  return { traces: all, axes: RATE_AXES, showlegend: false, hovermode: "closest", hoverlabel: { namelength: -1 } };
}

function waits({ series }, color) {
  const colors = { hit: "hit", compile: "compiled", queue: "joined" };
  const traces = Object.entries(WAITS).map(([sort, name]) => {
    const seconds = series.map((step) => step.waits[sort]?.p90);
    return { ...line(name, seconds, color(colors[sort])), text: seconds.map(duration), hovertemplate: "%{text}" };
  });
  const ticktext = TICK_SECONDS.map((seconds) => duration(seconds).replace(".0", ""));
  return { traces, axes: { yaxis: { type: "log", tickvals: TICK_SECONDS, ticktext } } };
}

// Plotly reads markup in labels, and does not wrap them.
const asText = (label) => label.match(/.{1,40}/gsu).map((part) => make("span", {}, part).innerHTML).join("<br>");
