// Moving about: by mouse, by touch, and to a node.
const camera = { x: 0, y: 0, scale: 1 };
const LEAST_FITTED_SCALE = 0.8; // the smallest text is then 8 pixels high
const LEAST_DRAG = 5, EDGE = 12, ALWAYS_VISIBLE = 60; // in pixels

const viewport = () => $("graph").getBoundingClientRect();
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// A part of the graph always stays in the window, so that it cannot be lost.
function pan(dx, dy) {
  const { width, height } = viewport();
  camera.x = clamp(camera.x + dx, ALWAYS_VISIBLE - layout.width * camera.scale, width - ALWAYS_VISIBLE);
  camera.y = clamp(camera.y + dy, ALWAYS_VISIBLE - layout.height * camera.scale, height - ALWAYS_VISIBLE);
  $("scene").setAttribute("transform", `translate(${camera.x},${camera.y}) scale(${camera.scale})`);
}

// The point (x, y) of the graph's window stays where it is.
function zoom(factor, x = viewport().width / 2, y = viewport().height / 2) {
  const scale = clamp(camera.scale * factor, 0.01, 6), growth = scale / camera.scale - 1;
  camera.scale = scale;
  pan((camera.x - x) * growth, (camera.y - y) * growth);
}

function showTop(scale) {
  const spare = viewport().width - layout.width * scale;
  // Where both columns do not fit, the forward one is shown whole.
  const forwardEnd = (layout.columns[0] + sizes.width) * scale;
  const x = spare >= 0 ? spare / 2 : Math.min(0, viewport().width - forwardEnd - 2);
  Object.assign(camera, { x, y: 0, scale });
  pan(0, 0);
}

let startingCamera; // while the camera is still there, a resize may choose another scale

// Fits the width if the text stays readable. Otherwise the text has its full size.
function showStart() {
  const fitted = viewport().width / layout.width;
  showTop(fitted < LEAST_FITTED_SCALE ? 1 : Math.min(fitted, 1.2));
  startingCamera = JSON.stringify(camera);
}

function showWhole() {
  const { width, height } = viewport();
  showTop(Math.min(1.2, width / layout.width, height / layout.height) || 1);
}

// Moves as little as it takes or, with `centre`, puts an item that is out of sight half way down.
function bringIntoView(item, { centre = false } = {}) {
  const box = item.querySelector(".box").getBoundingClientRect(), view = viewport();
  // If it cannot all fit, its start wins.
  const shift = (start, end, low, high) => Math.max(low + EDGE - start, Math.min(0, high - EDGE - end));
  let dy = shift(box.top, box.bottom, view.top, view.bottom);
  if (dy && centre) dy = Math.min(-camera.y, (view.top + view.bottom - box.top - box.bottom) / 2);
  pan(shift(box.left, box.right, view.left, view.right), dy);
}

$("graph").addEventListener("wheel", (event) => {
  event.preventDefault();
  const { left, top, height } = viewport();
  const unit = [1, 16, height][event.deltaMode]; // Firefox may count lines or pages
  if (event.ctrlKey || event.metaKey) zoom(Math.exp((-event.deltaY * unit) / 300), event.clientX - left, event.clientY - top);
  else pan(-event.deltaX * unit, -event.deltaY * unit);
}, { passive: false });

// One pointer drags, and two also pinch.
const pointers = new Map();
let isDragging = false;

function gesture() {
  const [a, b = a] = pointers.values();
  return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, spread: Math.hypot(a.x - b.x, a.y - b.y) };
}

$("graph").addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  if (event.isPrimary) pointers.clear(); // a release outside the page is never heard
  pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
  isDragging = pointers.size > 1;
});
addEventListener("pointermove", (event) => {
  const last = pointers.get(event.pointerId);
  if (!last || !event.buttons) return;
  isDragging ||= Math.hypot(event.clientX - last.x, event.clientY - last.y) >= LEAST_DRAG;
  if (!isDragging) return;
  const before = gesture();
  pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
  const after = gesture(), { left, top } = viewport();
  pan(after.x - before.x, after.y - before.y);
  if (before.spread && after.spread) zoom(after.spread / before.spread, after.x - left, after.y - top);
});
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, (event) => pointers.delete(event.pointerId));
// A drag ends in a click on whatever it started on.
$("graph").addEventListener("click", (event) => {
  if (isDragging) event.stopPropagation();
  isDragging = false;
}, { capture: true });

$("closer").addEventListener("click", () => zoom(1.3));
$("further").addEventListener("click", () => zoom(1 / 1.3));
$("fit").addEventListener("click", showWhole);
