"use strict";
const PAGE = 100; // rows drawn at a time, so that the size of a model does not matter
const FAILURES = ["fail", "crash", "timeout"];
const NOT_FINITE = Number.MAX_VALUE;
const NAME = 1; // the column after the row's number

// Strings become text nodes, so a name from a model is never parsed as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function format(value) {
  if (value === NOT_FINITE) return "not finite";
  if (typeof value !== "number" || Number.isInteger(value) && Math.abs(value) < 1e6) return String(value ?? "");
  return Math.abs(value) < 0.01 || Math.abs(value) >= 1000 ? value.toExponential(1) : value.toPrecision(3);
}

function firstWhere(rows, wanted) {
  return rows.toSorted((a, b) => wanted(b) - wanted(a));
}

function table(root) {
  const {columns, rows} = JSON.parse(root.querySelector("script").textContent);
  const status = columns.indexOf("status"), impact = columns.indexOf("impact");
  const order = firstWhere(rows, row => FAILURES.includes(row[status]));
  const greatestImpact = rows.reduce((most, row) => row[impact] < NOT_FINITE ? Math.max(most, row[impact]) : most, 0);
  const numeric = columns.map((_, column) => rows.some(row => typeof row[column] === "number") ? "number" : "");
  const search = element("input", {type: "search", placeholder: "Filter", ariaLabel: "Filter", oninput: () => draw()});
  const choices = new Map(["status", "op_type", "dtype"].filter(name => columns.includes(name)).map(name => {
    const values = [...new Set(rows.map(row => row[columns.indexOf(name)]))].sort();
    const options = [`any ${name.replace("_", " ")}`, ...values].map(value => element("option", {value}, value));
    return [name, element("select", {name, ariaLabel: name, onchange: () => draw()}, ...options)];
  }));
  const heads = columns.map((name, column) => element("th", {className: numeric[column]},
    element("button", {onclick: () => sort(column)}, name.replaceAll("_", " "))));
  const count = element("output"), body = element("tbody"), more = element("button", {className: "more"}, "Show more");
  root.append(element("p", {}, search, ...choices.values(), count), element("div", {className: "scroll"},
    element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body)), more);

  function cell(value, column) {
    const made = element("td", {className: numeric[column]}, element("div", {}, format(value)));
    if (column === status) made.className = `status ${value}`;
    if (column === impact) {
      made.className = "number impact";
      made.style.setProperty("--share", `${value && 100 * Math.min(value / greatestImpact, 1)}%`);
    }
    return made;
  }

  function draw(limit = PAGE) {
    const terms = search.value.toLowerCase().split(" ");
    const chosen = [...choices].filter(([, select]) => select.selectedIndex > 0);
    const kept = order.filter(row => chosen.every(([name, select]) => row[columns.indexOf(name)] === select.value)
      && terms.every(term => row.some(value => typeof value === "string" && value.toLowerCase().includes(term))));
    const shown = firstWhere(kept, row => row[NAME] === search.value).slice(0, limit);
    body.replaceChildren(...shown.map(row => element("tr", {}, ...row.map(cell))));
    count.value = `${kept.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
    more.hidden = kept.length <= limit;
    more.onclick = () => draw(limit + 5 * PAGE);
  }

  function sort(column) {
    const descending = heads[column].ariaSort ? heads[column].ariaSort === "ascending" : column > 0 && numeric[column];
    const compare = numeric[column] ? (a, b) => a - b : new Intl.Collator("en", {numeric: true}).compare;
    order.sort(({[column]: a}, {[column]: b}) => (a === null) - (b === null) || (descending ? compare(b, a) : compare(a, b)));
    for (const head of heads) head.ariaSort = null;
    heads[column].ariaSort = descending ? "descending" : "ascending";
    draw();
  }

  function show(text, values = {}) {
    search.value = text;
    for (const [name, select] of choices) select.value = values[name] ?? select.options[0].value;
    draw();
    root.scrollIntoView();
  }

  draw();
  return {columns, rows, show};
}

const tables = Object.fromEntries([...document.querySelectorAll(".records")].map(root => [root.id, table(root)]));

document.getElementById("matrix")?.addEventListener("click", event => {
  const cell = event.target.closest("a")?.dataset;
  if (cell) tables.cases.show("", {op_type: cell.op, dtype: cell.type});
});

const plot = document.querySelector("#chart svg");
if (plot) {
  const {columns, rows, show} = tables.nodes;
  const errors = columns.flatMap((name, column) => name.endsWith("_error") ? [column] : []);
  const size = row => row[errors[0]] ?? -1, op = columns.indexOf("op_type");
  // Many nodes share a pixel, so of those near the pointer the worst is meant.
  const pointed = event => {
    const {left, width} = plot.getBoundingClientRect();
    const at = offset => (event.clientX + offset - left) / width * rows.length;
    const near = rows.slice(Math.max(0, Math.min(Math.floor(at(-4)), rows.length - 1)), Math.max(1, Math.ceil(at(4))));
    return near.reduce((worst, row) => size(row) > size(worst) ? row : worst);
  };
  plot.onpointermove = event => {
    const row = pointed(event), known = errors.filter(column => row[column] !== null);
    const parts = known.map(column => `${columns[column].replace("_", " ")} ${format(row[column])}`);
    document.getElementById("pointed").textContent = [`${row[op]} ${row[NAME]}`, ...parts].join(", ");
  };
  plot.onclick = event => show(pointed(event)[NAME]);
}
