// Draws the graph, and opens, closes and chooses its rows.
// An `item` is what takes the focus: a shut row's node, or an open row's heading.
const LINK_CLASSES = { [FLOW]: "flow", [SAVED]: "saved", [GIVEN]: "given" };
const SIGN_OVERHANG = 10; // a heading's outline goes round its "−"
let layout;
const items = new Map(); // by node. Both nodes of an open row have its heading.

const classes = (...names) => names.filter(Boolean).join(" ");
const weight = (node) => (twoSided && !isBackward(node) ? rows[rowNumber(node)].saved : face(node).bytes);

// The item that is drawn for a node: its own, or that of the shut group around it.
function itemFor(node) {
  const shut = layout.shownBy[rowNumber(node)];
  return shut < 0 ? items.get(node) : items.get(2 * shut + (node % 2)) ?? items.get(firstNode(shut));
}

// It reaches to the left of its column by `overhang`.
function addItem(node, kind, [x, y], height, label, overhang = 0) {
  const row = rows[rowNumber(node)];
  const item = add($("scene"), "g", {
    class: classes(kind, row.isFault && "fault", row.holdsFault && "holds-fault"),
    "data-node": node, transform: `translate(${x},${y})`, tabindex: 0, role: "button", "aria-label": label,
  });
  if (row.opens) item.setAttribute("aria-expanded", state.opened.has(rowNumber(node)));
  add(item, "title", {}, label);
  add(item, "rect", { class: "ring", x: -4 - overhang, y: -4, width: sizes.width + overhang + 8, height: height + 8, rx: 9 });
  items.set(node, item);
  return item;
}

function addTextLine(item, y, [leftClass, left], [rightClass, right] = []) {
  if (left) add(item, "text", { class: leftClass, x: sizes.indent, y }, left);
  if (right) add(item, "text", { class: classes("right", rightClass), x: sizes.width - sizes.padding, y }, right);
}

function noteClass(row, note) {
  if (!note.startsWith("keeps")) return "verdict";
  return row.saved ? "kept" : "";
}

function drawNode(node, heaviest) {
  const { width, height, indent } = sizes, shown = face(node), row = rows[rowNumber(node)];
  const label = [shown.title, shown.note, shown.detail, shown.place].filter(Boolean).join("\n");
  const kind = classes("node", row.opens && row.kind !== "op" && "group");
  const item = addItem(node, kind, layout.boxes.get(node), height, label);
  const shade = `hsl(32 95% ${99 - 42 * Math.sqrt(weight(node) / heaviest)}%)`;
  const fill = $("shade").checked && !shown.coloured ? shade : shown.fill;
  add(item, "rect", { class: "box", width, height, rx: 7, fill });
  const [title, detail, place, numbers] = shown.short, top = numbers ? 14 : height / 2 - 2;
  addTextLine(item, top, ["title", title], [noteClass(row, shown.note), shown.note]);
  addTextLine(item, top + 13, ["", detail], ["", place]);
  addTextLine(item, top + 26, ["numbers", numbers]);
  if (row.opens) {
    const toggle = add(item, "g", { class: "toggle" });
    add(toggle, "rect", { class: "target", width: indent, height });
    add(toggle, "text", { class: "sign", x: indent / 2, y: height / 2 + 5 }, "+");
  }
}

function drawHeading({ n, top }) {
  const { width, header, indent } = sizes, row = rows[n];
  const label = [row.title, row.note].filter(Boolean).join("\n");
  const item = addItem(firstNode(n), "heading", [layout.columns[0], top + 2], header, label, SIGN_OVERHANG);
  items.set(2 * n + 1, item);
  add(item, "rect", { class: "box", x: -SIGN_OVERHANG, width: width + SIGN_OVERHANG, height: header, rx: 4 });
  // To the left of the link that runs down to the first row.
  add(item, "text", { class: "sign", x: 0, y: 15 }, "−");
  addTextLine(item, 14, ["title", row.shortTitle], [noteClass(row, row.note), row.note]);
}

function draw() {
  const scene = $("scene"), { margin, inset, indent, top } = sizes;
  const focused = document.activeElement?.dataset?.node;
  const before = layout;
  layout = layOut();
  // More lanes or frames move the columns, but a row should stay under the pointer.
  if (before) pan((before.columns[0] - layout.columns[0]) * camera.scale, 0);
  scene.replaceChildren();
  items.clear();
  if (twoSided) {
    ["forward ↓", "backward ↑"].forEach((word, i) => add(scene, "text", { x: layout.columns[i] + indent, y: top - 12 }, word));
  }
  for (const frame of layout.frames) {
    const x = margin + frame.level * inset, look = classes("frame", rows[frame.n].isFault && "fault");
    add(scene, "rect", { class: look, x, y: frame.top, width: layout.width - 2 * x, height: frame.bottom - frame.top, rx: 8 });
  }
  for (const link of layout.links) {
    link.element = add(scene, "polyline", {
      class: `link ${LINK_CLASSES[link.kind]}`, points: link.points.join(" "), "stroke-width": link.thickness,
    });
    add(link.element, "title", {}, formatBytes(link.bytes));
  }
  const heaviest = [1, 1];
  for (const node of layout.boxes.keys()) heaviest[node % 2] = Math.max(heaviest[node % 2], weight(node));
  // In the order of reading, which is also that of the Tab key.
  const frames = new Map(layout.frames.map((frame) => [2 * frame.n, frame]));
  for (const node of [...frames.keys(), ...layout.boxes.keys()].sort((a, b) => a - b)) {
    if (frames.has(node)) drawHeading(frames.get(node));
    else drawNode(node, heaviest[node % 2]);
  }
  highlight();
  if (focused !== undefined) (itemFor(Number(focused)) ?? $("graph")).focus({ preventScroll: true });
}

function highlight() {
  const matched = new Set(state.matches.filter((node) => isShown(rowNumber(node))).map(itemFor));
  for (const item of items.values()) {
    item.classList.toggle("match", matched.has(item));
    item.classList.toggle("chosen", item === items.get(state.chosen));
  }
  for (const { source, target, element } of layout.links) {
    element.classList.toggle("chosen", source === state.chosen || target === state.chosen);
  }
}

function showReshapes() {
  $("reshapes").checked = state.reshapes = true;
}

function toggle(n) {
  if (!state.opened.delete(n)) state.opened.add(n);
  // A scope that holds only reshapes would open into nothing.
  if (state.opened.has(n) && rows.slice(n + 1, rows[n].end).every((row) => row.reshape)) showReshapes();
  draw();
  if (document.activeElement?.matches(":focus-visible[data-node]")) bringIntoView(document.activeElement);
}

// -1 chooses nothing.
function choose(node) {
  state.chosen = node;
  highlight();
  showDetails(node);
}

// Opens the groups around a node, chooses it and moves to it. The zoom stays.
function reveal(node, { focus = false } = {}) {
  const n = rowNumber(node);
  for (let outer = rows[n].parent; outer > 0; outer = rows[outer].parent) state.opened.add(outer);
  if (rows[n].reshape) showReshapes();
  draw();
  choose(node);
  bringIntoView(items.get(node), { centre: true });
  if (focus) items.get(node).focus({ preventScroll: true });
}

$("scene").addEventListener("click", (event) => {
  const item = event.target.closest("[data-node]");
  if (!item) return;
  const node = Number(item.dataset.node), n = rowNumber(node);
  const onSwitch = item.matches(".heading") || event.target.closest(".toggle");
  if (!onSwitch) choose(node);
  // The second click of a double click opens a node. On a switch it would undo the first.
  if (rows[n].opens && event.detail === (onSwitch ? 1 : 2)) toggle(n);
  else if (onSwitch && event.detail === 0) toggle(n); // a screen reader's click
});
$("shade").addEventListener("change", draw);
$("reshapes").addEventListener("change", () => {
  state.reshapes = $("reshapes").checked;
  draw();
});
