"use strict";
// Fills the table of findings. Only one page of rows is in the document, however many there are.
// Text from files is set through textContent alone, so it never becomes markup.
const PAGE = 100;
const byId = (id) => document.getElementById(id);
const { columns, rows } = JSON.parse(byId("data").textContent);
// With its numbers padded, layer 10 sorts after layer 9.
const padded = (text) => text.replace(/\d+/g, (digits) => digits.padStart(12, "0"));
let sorted = rows, matching = rows, first = 0;

function cellText(value, { style }) {
  if (value === null) return "";
  if (style !== "number") return value;
  if (Number.isInteger(value) && value < 1e15) return value.toLocaleString("en");
  return value < 1e-4 || value >= 1e3 ? value.toExponential(2) : value.toPrecision(3);
}

// A map of a tensor is its rows of cells with spaces between them, and a "#" where it differs.
function sketch(map) {
  const lines = map.split(" ");
  const canvas = Object.assign(document.createElement("canvas"), { width: lines[0].length, height: lines.length });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "#c62828" });
  lines.forEach((line, y) => [...line].forEach((cell, x) => cell === "#" && pen.fillRect(x, y, 1, 1)));
  return canvas;
}

function draw() {
  const body = byId("findings").tBodies[0];
  const end = Math.min(first + PAGE, matching.length);
  body.replaceChildren();
  for (const row of matching.slice(first, end)) {
    const line = body.insertRow();
    columns.forEach((column, at) => {
      const cell = Object.assign(line.insertCell(), { className: column.style });
      if (column.style === "sketch" && row[at]) cell.append(sketch(row[at]));
      else cell.textContent = cellText(row[at], column);
    });
  }
  const [from, to, total] = [first + 1, end, matching.length].map((each) => each.toLocaleString("en"));
  byId("range").textContent = end ? `${from} to ${to} of ${total}` : "Nothing matches";
  byId("previous").disabled = first === 0;
  byId("next").disabled = end === matching.length;
}

function filter() {
  const wanted = byId("filter").value.toLowerCase();
  const fits = (value) => typeof value === "string" && value.toLowerCase().includes(wanted);
  matching = wanted ? sorted.filter((row) => row.some(fits)) : sorted;
  first = 0;
  draw();
}

function sortBy(at, header) {
  const isNumber = columns[at].style === "number";
  const before = header.getAttribute("aria-sort");
  const descends = before ? before === "ascending" : isNumber;
  for (const each of header.parentNode.children) each.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descends ? "descending" : "ascending");
  const keyed = rows.filter((row) => row[at] !== null).map((row) => [isNumber ? row[at] : padded(row[at]), row]);
  keyed.sort(([a], [b]) => (descends ? -1 : 1) * ((a > b) - (a < b)));
  sorted = keyed.map(([, row]) => row).concat(rows.filter((row) => row[at] === null));
  filter();
}

const head = byId("findings").createTHead().insertRow();
columns.forEach(({ title, style }, at) => {
  const header = head.appendChild(Object.assign(document.createElement("th"), { className: style }));
  const button = header.appendChild(Object.assign(document.createElement("button"), { textContent: title }));
  button.addEventListener("click", () => sortBy(at, header));
});
byId("filter").addEventListener("input", filter);
byId("previous").addEventListener("click", () => { first -= PAGE; draw(); });
byId("next").addEventListener("click", () => { first += PAGE; draw(); });
byId("table").hidden = false;
draw();
