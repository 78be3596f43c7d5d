// The period and the filters, which every figure and list follows.
import { changed, FACETS, here } from "./address.js";
import { get } from "./api.js";
import { choice, make } from "./elements.js";
import { DAY, facetValue, moment, stepName, typedValue } from "./formats.js";

const PERIODS = { hour: "Hour", day: "Day", month: "Month", all: "All" };
const SHORTER = { [DAY]: "day", 3600: "hour", 60: "minute" };

// The period that is one step of a chart.
export const stepAt = (at, seconds) => ({ period: SHORTER[seconds], until: at + seconds });

export function toolbar({ toolchains }) {
  const { query } = here();
  const period = query.get("period") ?? "day";
  const periods = Object.entries(PERIODS).map(([name, text]) =>
    choice(changed({ period: name, until: null }), text, name === period && !query.has("until")));
  const chips = Object.keys(FACETS).filter((facet) => query.has(facet)).map((facet) =>
    chip(`${FACETS[facet]}: ${facetValue(facet, query.get(facet), toolchains)}`, { [facet]: null }));
  if (query.has("until")) chips.unshift(chip(pastPeriod(period, Number(query.get("until"))), { period: null, until: null }));
  return [make("nav", { className: "choices", ariaLabel: "Period" }, ...periods), ...chips, filterForm(toolchains)];
}

// For the members of the address that only one list takes, each with its name.
export const ownChips = (names) => Object.entries(names).filter(([member]) => here().query.has(member))
  .map(([member, name]) => chip(`${name}: ${here().query.get(member)}`, { [member]: null }));

export const chip = (text, removal) => make("a", { className: "chip", href: changed(removal), title: "Remove this filter" }, text);

const pastPeriod = (period, until) =>
  period === "day" && until % DAY === 0 ? stepName(until - DAY, DAY) : `The ${period} up to ${moment(until)}`;

function filterForm(toolchains) {
  const options = Object.entries(FACETS).map(([value, text]) => make("option", { value }, text));
  const suggest = async ({ target: { form } }) => {
    const facet = form.elements.facet.value;
    const found = await get(`by/${facet}`, new URLSearchParams({ period: here().query.get("period") ?? "day" })).catch(() => ({ rows: [] }));
    if (facet !== form.elements.facet.value) return; // the reader chose another filter meanwhile
    form.querySelector("datalist").replaceChildren(
      ...found.rows.map(({ value, route }) => make("option", { value }, facetValue(facet, value, toolchains, route))));
  };
  const input = make("input", { name: "value", ariaLabel: "Filter's value", required: true, maxLength: 500, autocomplete: "off", onfocus: suggest });
  input.setAttribute("list", "suggestions");
  const onsubmit = (event) => {
    event.preventDefault();
    const { facet, value } = event.target.elements;
    location.hash = changed({ [facet.value]: typedValue(facet.value, value.value.trim(), toolchains) });
    value.value = "";
  };
  return make("form", { onsubmit }, make("select", { name: "facet", ariaLabel: "Filter by" }, ...options), input,
    make("datalist", { id: "suggestions", data: { keep: "" } }), make("button", {}, "Filter"));
}
