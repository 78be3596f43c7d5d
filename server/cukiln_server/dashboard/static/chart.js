import { sum } from "./formats.js";

// Plotly reads markup in labels, so it is given only numbers, dates and our own words.
export function drawSeries(element, series) {
  const style = getComputedStyle(element);
  const color = (name) => style.getPropertyValue(`--${name}`);
  const x = series.map((step) => new Date(step.at * 1000));
  const requests = {
    name: "Requests", type: "bar", x, y: series.map((step) => sum(step.outcomes)),
    marker: { color: color("bars") },
  };
  const rate = {
    name: "Hit rate", mode: "lines+markers", x, y: series.map((step) => step.hit_rate),
    yaxis: "y2", line: { color: color("accent") }, cliponaxis: false,
  };
  const layout = {
    height: 220, margin: { t: 10, r: 40, b: 40, l: 45 }, hovermode: "x unified",
    paper_bgcolor: color("card"), plot_bgcolor: color("card"), font: { color: color("quiet") },
    legend: { orientation: "h", y: 1.2 },
    xaxis: { fixedrange: true, showgrid: false },
    yaxis: { fixedrange: true, showgrid: false, side: "right", rangemode: "tozero" },
    yaxis2: {
      fixedrange: true, overlaying: "y", side: "left", range: [0, 1.02], tickmode: "linear",
      dtick: 0.25, tickformat: ".0%", gridcolor: color("rule"),
    },
  };
  Plotly.react(element, [requests, rate], layout, { displayModeBar: false, responsive: true });
}
