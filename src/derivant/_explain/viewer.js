"use strict";
// Users' text reaches the page only through textContent. Rows are placed as in layout.py.
// The data is written by export.py. A `side` is a node's id: twice its row's number `n`, plus one if it is backward.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { strings, height, twoSided } = data;
const { width, gap, middle, lane, inset, header, margin } = data.sizes;

const rows = data.rows.map(([size, saved, kind, heading, scope], n) => ({
  end: n + size, saved, kind: strings[kind], heading: strings[heading], scope: strings[scope],
  opens: size > 1, parent: -1,
}));
rows.forEach((row, n) => {
  for (let child = n + 1; child < row.end; child = rows[child].end) rows[child].parent = n;
});

function face(side) {
  const [title, detail, place, numbers, fill, coloured, bytes, file, line] = data.faces[side];
  return {
    title: strings[title], detail: strings[detail], place: strings[place],
    numbers: strings[numbers], fill: strings[fill], coloured, bytes, file, line,
  };
}

function formatBytes(count) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  let unit = 0;
  for (; count >= 999.5 && unit < units.length - 1; unit++) count /= 1000;
  return `${Number(count.toPrecision(3))} ${units[unit]}`;
}

// Layout

let opened = new Set(data.opened);

function stack() {
  const tops = new Map(), frames = [], around = [], owner = new Int32Array(rows.length).fill(-1);
  let y = margin + 2 * header, n = 1;
  while (n < rows.length || around.length) {
    if (around.length && rows[around.at(-1).n].end <= n) {
      around.pop().bottom = y - gap + inset;
      y += inset;
    } else if (opened.has(n)) {
      frames.push({ n, level: around.length, top: y - inset });
      around.push(frames.at(-1));
      y += header;
      n += 1;
    } else {
      tops.set(n, y);
      owner.fill(n, n, rows[n].end);
      y += height + gap;
      n = rows[n].end;
    }
  }
  return { tops, frames, owner, bottom: y - gap + margin };
}

function visibleLinks(owner, ranks) {
  const links = new Map(), seen = (side) => 2 * owner[side >> 1] + (side & 1);
  for (let i = 0; i < data.links.length; i += 3) {
    const a = seen(data.links[i]), b = seen(data.links[i + 1]), kind = data.links[i + 2];
    if (a === b || !ranks.has(a) || !ranks.has(b)) continue;
    const key = a * 2 * rows.length + b;
    if (!links.has(key) || kind < links.get(key).kind) links.set(key, { a, b, kind });
  }
  return [...links.values()];
}

function assignLanes(links, ranks) {
  const spans = new Map(), lanes = new Map(), used = [[], []];
  for (const { a, b } of links) {
    const p = ranks.get(a), q = ranks.get(b);
    if (a % 2 !== b % 2 || Math.abs(p - q) <= 1) continue;
    const [low, high] = spans.get(a) ?? [p, p];
    spans.set(a, [Math.min(low, q), Math.max(high, q)]);
  }
  const order = [...spans].sort(([a, s], [b, t]) => s[1] - s[0] - (t[1] - t[0]) || a - b);
  for (const [a, [low, high]] of order) {
    const taken = used[a % 2];
    let free = taken.findIndex((runs) => runs.every(([p, q]) => q <= low || high <= p));
    if (free < 0) free = taken.push([]) - 1;
    taken[free].push([low, high]);
    lanes.set(a, free);
  }
  return { lanes, counts: used.map((taken) => taken.length) };
}

function layOut() {
  const { tops, frames, owner, bottom } = stack(), ranks = new Map(), next = [0, 0];
  for (const n of tops.keys()) {
    for (const side of [2 * n, 2 * n + 1]) if (data.faces[side]) ranks.set(side, next[side % 2]++);
  }
  const links = visibleLinks(owner, ranks), { lanes, counts } = assignLanes(links, ranks);
  const levels = frames.reduce((most, frame) => Math.max(most, frame.level + 1), 0);
  const left = margin + levels * inset + (counts[0] + 1) * lane;
  const columns = [left, left + width + middle];
  const total = columns[twoSided ? 1 : 0] + width + (counts[1] + 1) * lane + levels * inset + margin;
  const boxes = new Map([...ranks.keys()].map((s) => [s, [columns[s % 2], tops.get(s >> 1)]]));
  for (const link of links) {
    const { a, b } = link, [xa, ya] = boxes.get(a), [xb, yb] = boxes.get(b), half = height / 2;
    if (a % 2 !== b % 2) {
      link.points = xa < xb ? [[xa + width, ya + half], [xb, yb + half]] : [[xa, ya + half], [xb + width, yb + half]];
    } else if (Math.abs(ranks.get(a) - ranks.get(b)) === 1) {
      const x = xa + width * 0.8;
      link.points = ya < yb ? [[x, ya + height], [x, yb]] : [[x, ya], [x, yb + height]];
    } else {
      const edge = a % 2 ? xa + width : xa, turn = ya < yb ? half / 3 : -half / 3;
      const x = edge + (lanes.get(a) + 1.6) * lane * (a % 2 ? 1 : -1);
      const start = ya + half + turn, stop = yb + half - turn;
      link.points = [[edge, start], [x, start], [x, stop], [edge, stop]];
    }
  }
  return { boxes, frames, links, owner, columns, width: total, height: bottom };
}

// Drawing

let layout, chosen = -1, matches = [], current = -1;
const camera = { x: 0, y: 0, scale: 1 };

function add(parent, tag, attributes = {}, text = undefined) {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function clip(text, cells) {
  let used = 0, kept = "";
  for (const letter of text) {
    used += letter.codePointAt(0) > 0x2e80 ? 2 : 1;
    if (used > cells) return kept + "…";
    kept += letter;
  }
  return kept;
}

const visibleSide = (side) => 2 * layout.owner[side >> 1] + (side & 1);
const weight = (side) => (twoSided && side % 2 === 0 ? rows[side >> 1].saved : face(side).bytes);

function drawNode(scene, side, x, y, heaviest, matched) {
  const shown = face(side), n = side >> 1, row = rows[n];
  const marks = [row.opens && row.kind !== "op" && "group", matched && "match", side === chosen && "chosen"];
  const node = add(scene, "g", {
    class: ["node", ...marks].filter(Boolean).join(" "), "data-side": side, tabindex: 0,
    transform: `translate(${x},${y})`,
  });
  const shaded = $("shade").checked && !shown.coloured;
  const lightness = 99 - 42 * Math.sqrt(weight(side) / heaviest);
  add(node, "rect", { width, height, rx: 7, fill: shaded ? `hsl(32 95% ${lightness}%)` : shown.fill });
  add(node, "title", {}, [shown.title, shown.detail, shown.place].filter(Boolean).join("\n"));
  const letters = [...shown.title], long = row.kind === "input" && letters.length > 31;
  const title = long ? [...letters.slice(0, 8), "…", ...letters.slice(-22)].join("") : shown.title;
  const lines = [["title", title, 31], ["", shown.detail, 44], ["", shown.place, 44], ["numbers", shown.numbers, 44]];
  lines.filter(([, text]) => text).forEach(([kind, text, cells], i, all) => {
    const base = height / 2 + 12 * (i - all.length / 2) + 9.5;
    add(node, "text", { class: kind, x: width / 2, y: base }, clip(text, cells));
  });
  node.addEventListener("click", () => choose(side));
  node.addEventListener("keydown", (event) => {
    if (event.key === "Enter") choose(side);
    if (event.key === " " && row.opens) toggle(n);
  });
  if (row.opens) {
    add(node, "text", { class: "toggle", x: 11, y: 17 }, "+").addEventListener("click", (event) => {
      event.stopPropagation();
      toggle(n);
    });
    node.addEventListener("dblclick", () => toggle(n));
  }
  if (row.saved && side % 2 === 0) {
    add(scene, "text", { class: "kept", x: x + width + 6, y: y + 12 }, `keeps ${formatBytes(row.saved)}`);
  }
}

function draw() {
  layout = layOut();
  const scene = $("scene");
  scene.replaceChildren();
  if (twoSided) {
    ["forward ↓", "backward ↑"].forEach((word, i) =>
      add(scene, "text", { class: "side", x: layout.columns[i], y: margin + header }, word));
  }
  for (const { n, level, top, bottom } of layout.frames) {
    const frame = add(scene, "g", { class: "frame", "data-row": n }), x = margin + level * inset;
    add(frame, "rect", { x, y: top, width: layout.width - 2 * x, height: bottom - top, rx: 8 });
    const title = add(frame, "text", { x: layout.columns[0], y: top + 18, tabindex: 0 }, `− ${clip(rows[n].heading, 25)}`);
    add(frame, "title", {}, rows[n].heading);
    title.addEventListener("click", () => toggle(n));
    title.addEventListener("keydown", (event) => [" ", "Enter"].includes(event.key) && toggle(n));
  }
  for (const { a, b, kind, points } of layout.links) {
    const marks = ["link", ["", "saved", "given"][kind], (a === chosen || b === chosen) && "chosen"];
    add(scene, "polyline", { class: marks.filter(Boolean).join(" "), points: points.join(" "), "data-ends": `${a} ${b}` });
  }
  const heaviest = [1, 1], matched = new Set(matches.map(visibleSide));
  for (const side of layout.boxes.keys()) heaviest[side % 2] = Math.max(heaviest[side % 2], weight(side));
  for (const [side, [x, y]] of layout.boxes) drawNode(scene, side, x, y, heaviest[side % 2], matched.has(side));
}

function toggle(n) {
  if (!opened.delete(n)) opened.add(n);
  draw();
}

function choose(side) {
  chosen = side;
  for (const node of document.querySelectorAll(".node")) node.classList.toggle("chosen", +node.dataset.side === side);
  for (const link of document.querySelectorAll(".link")) {
    link.classList.toggle("chosen", link.dataset.ends.split(" ").includes(String(side)));
  }
  const shown = face(side), row = rows[side >> 1], panel = $("details");
  panel.replaceChildren();
  add(panel, "h2", {}, shown.title);
  const facts = [shown.detail, shown.numbers, row.scope && `in ${row.scope}`,
    row.saved && `keeps ${formatBytes(row.saved)} for the backward pass`,
    shown.line && `${strings[shown.file]}:${shown.line}`];
  for (const fact of facts.filter(Boolean)) add(panel, "p", {}, fact);
  const source = data.sources[shown.file];
  if (!source?.[shown.line]) return;
  const listing = add(panel, "pre", { id: "source" });
  for (let line = shown.line - 3; line <= shown.line + 3; line++) {
    if (line in source) add(listing, line === shown.line ? "mark" : "span", {}, `${String(line).padStart(4)}  ${source[line]}\n`);
  }
}

// Moving about

function look() {
  $("scene").setAttribute("transform", `translate(${camera.x},${camera.y}) scale(${camera.scale})`);
}

function zoom(factor, x = $("graph").clientWidth / 2, y = $("graph").clientHeight / 2) {
  factor = Math.min(Math.max(camera.scale * factor, 0.01), 6) / camera.scale;
  Object.assign(camera, { x: x + (camera.x - x) * factor, y: y + (camera.y - y) * factor, scale: camera.scale * factor });
  look();
}

function fit(whole) {
  const { clientWidth, clientHeight } = $("graph");
  const scale = Math.min(1.25, clientWidth / layout.width, whole ? clientHeight / layout.height : 2) || 1;
  Object.assign(camera, { x: Math.max(0, (clientWidth - layout.width * scale) / 2), y: 0, scale });
  look();
}

function reveal(side) {
  opened.delete(side >> 1);
  for (let n = rows[side >> 1].parent; n > 0; n = rows[n].parent) opened.add(n);
  draw();
  choose(side);
  fit(false);
  camera.y = Math.min(0, $("graph").clientHeight / 2 - layout.boxes.get(side)[1] * camera.scale);
  look();
}

$("graph").addEventListener("wheel", (event) => {
  event.preventDefault();
  const { left, top } = $("graph").getBoundingClientRect();
  if (event.ctrlKey || event.metaKey) return zoom(Math.exp(-event.deltaY / 300), event.clientX - left, event.clientY - top);
  camera.x -= event.deltaX;
  camera.y -= event.deltaY;
  look();
}, { passive: false });

let held = null;
$("graph").addEventListener("pointerdown", (event) => { held = [event.clientX - camera.x, event.clientY - camera.y]; });
addEventListener("pointerup", () => { held = null; });
addEventListener("pointermove", (event) => {
  if (!held || !event.buttons) return;
  [camera.x, camera.y] = [event.clientX - held[0], event.clientY - held[1]];
  look();
});
$("closer").addEventListener("click", () => zoom(1.3));
$("further").addEventListener("click", () => zoom(1 / 1.3));
$("fit").addEventListener("click", () => fit(true));
$("shade").addEventListener("change", draw);
$("reset").addEventListener("click", () => {
  opened = new Set(data.opened);
  draw();
  fit(false);
});

// Search, which looks inside closed groups too

$("search").addEventListener("input", () => {
  const wanted = $("search").value.trim().toLowerCase();
  const hit = strings.map((text) => wanted !== "" && text.toLowerCase().includes(wanted));
  matches = [];
  current = -1;
  data.faces.forEach((shown, side) => {
    if (!shown) return;
    const { kind, scope, parent } = rows[side >> 1];
    if (["repeat", "part", "more", "pass"].includes(kind)) return;
    if (rows[parent].kind === "op" && matches.includes(2 * parent + (side % 2), -4)) return;
    const named = hit[data.rows[side >> 1][4]] && !hit[data.rows[parent][4]] && scope;
    if (named || hit[shown[0]] || hit[shown[1]] || hit[shown[2]]) matches.push(side);
  });
  $("found").textContent = wanted && (matches.length ? `${matches.length} found; Enter goes to the next` : "none found");
  draw();
});
$("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !matches.length) return;
  if (event.shiftKey) current = (current > 0 ? current : matches.length) - 1;
  else current = (current + 1) % matches.length;
  $("found").textContent = `${current + 1} of ${matches.length}`;
  reveal(matches[current]);
});

// The memory timeline

function drawTimeline() {
  const moments = data.timeline, chart = $("timeline");
  $("memory").hidden = !moments.length;
  const peak = moments.reduce((most, [bytes]) => Math.max(most, bytes), 0);
  const caption = `Memory by the graph's count, forward and then backward: peak ${formatBytes(peak)}`;
  $("moment").textContent = caption;
  chart.setAttribute("viewBox", `0 0 ${moments.length} 100`);
  moments.forEach(([bytes, side], x) => {
    const tall = (100 * bytes) / (peak || 1);
    add(chart, "rect", { class: side % 2 ? "backward" : "forward", x, y: 100 - tall, width: 1.05, height: tall });
  });
  const under = (event) => {
    const { left, width: span } = chart.getBoundingClientRect();
    return moments[Math.max(0, Math.min(moments.length - 1, Math.floor(((event.clientX - left) / span) * moments.length)))];
  };
  chart.addEventListener("pointermove", (event) => {
    const [bytes, side] = under(event), { scope } = rows[side >> 1];
    $("moment").textContent = `${caption}. ${formatBytes(bytes)} at ${face(side).title}${scope && ` in ${scope}`}`;
  });
  chart.addEventListener("click", (event) => reveal(under(event)[1]));
}

drawTimeline();
draw();
fit(false);
