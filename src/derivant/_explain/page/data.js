// The data that webpage.py writes, and what the reader has opened and chosen.
// Users' text reaches the page only through textContent.
// A `node` is an id: twice its row's number `n`, plus one if it is on the backward side.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { strings, sizes, twoSided } = data;
const FLOW = 0, SAVED = 1, GIVEN = 2;

const rows = data.rows.map(([size, saved, reshape, fault, ...texts], n) => {
  const [kind, scope, rankedAs, title, shortTitle, note] = texts.map((i) => strings[i]);
  return {
    end: n + size, opens: size > 1, parent: -1, saved, reshape, kind, scope, rankedAs, title, shortTitle,
    note, isFault: fault === 2, holdsFault: fault === 1,
  };
});
rows.forEach((row, n) => {
  for (let child = n + 1; child < row.end; child = rows[child].end) rows[child].parent = n;
});

const faults = data.faults.map(([n, name, verdict, file, line]) => ({ n, name, verdict, file, line }));

const state = { opened: new Set(data.opened), reshapes: data.reshapes, chosen: -1, matches: [] };

const rowNumber = (node) => node >> 1;
const isBackward = (node) => node % 2 === 1;
const firstNode = (n) => (data.faces[2 * n] ? 2 * n : 2 * n + 1);
const isShown = (n) => state.reshapes || !rows[n].reshape;

function face(node) {
  const [coloured, bytes, file, line, ...texts] = data.faces[node];
  const [title, note, detail, place, numbers, fill, ...short] = texts.map((i) => strings[i]);
  return { coloured, bytes, file, line, title, note, detail, place, numbers, fill, short };
}

function formatBytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  let unit = 0;
  for (; count >= 999.5 && unit < units.length - 1; unit++) count /= 1000;
  return `${Number(count.toPrecision(3))} ${units[unit]}`;
}

const formatPlace = (file, line) => `${strings[file].split(/[\\/]/).at(-1)}:${line}`;

function add(parent, tag, attributes = {}, text = undefined) {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}
