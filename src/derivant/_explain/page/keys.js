// The keyboard. Tab is the browser's own: the camera only follows it.
const STEP = 60; // in pixels

const MOVES = {
  ArrowLeft: () => pan(STEP, 0),
  ArrowRight: () => pan(-STEP, 0),
  ArrowUp: () => pan(0, STEP),
  ArrowDown: () => pan(0, -STEP),
  PageUp: () => pan(0, 0.8 * viewport().height),
  PageDown: () => pan(0, -0.8 * viewport().height),
  Home: () => pan(0, -camera.y),
  End: () => pan(0, Math.min(0, viewport().height - layout.height * camera.scale) - camera.y),
  "+": () => zoom(1.3),
  "=": () => zoom(1.3),
  "-": () => zoom(1 / 1.3),
  0: showWhole,
};

function activate(item) {
  const node = Number(item.dataset.node);
  choose(node);
  if (rows[rowNumber(node)].opens) toggle(rowNumber(node));
}

function returnToRanking() {
  const wasInPanel = $("details").contains(document.activeElement);
  choose(-1);
  if (wasInPanel) goToPanel();
}

const goToPanel = () => document.querySelector("aside").focus();

function goToSearch() {
  $("search").focus();
  $("search").select();
}

function actionFor({ key, target }) {
  if (target === $("search")) return undefined;
  if (key === "/") return goToSearch;
  if (key === "p" || key === "P") return goToPanel;
  if (key === "Escape") return returnToRanking;
  if (key === "Enter" || key === " ") return target.matches("[data-node]") ? () => activate(target) : undefined;
  // The panel scrolls by these keys, and the timeline steps.
  return target.closest("aside, footer") ? undefined : MOVES[key];
}

addEventListener("keydown", (event) => {
  const action = event.ctrlKey || event.metaKey || event.altKey ? undefined : actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
});

// On the window, since Chromium makes any SVG element with such a listener a stop for Tab.
addEventListener("focusin", ({ target }) => {
  if (target.matches(":focus-visible[data-node]") && !pointers.size) bringIntoView(target);
});
