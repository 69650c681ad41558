// Search, which looks inside closed groups too.
const FOLDS = ["repeat", "more", "pass", "part", "line"]; // these only repeat what is inside them
let currentMatch = -1;

// A no-break or a wide space is found by a plain one.
const folded = (text) => text.normalize("NFKC").toLowerCase();
let foldedStrings;

// A test of whether a node matches. "model.py:10" is that line alone, and not line 100.
function matcher(query) {
  foldedStrings ??= strings.map(folded);
  const holding = (part) => new Set(strings.filter((_, i) => foldedStrings[i].includes(part)));
  const hits = holding(query), [, path, number] = query.match(/^(.*\.\w+|.*>):(\d+)$/) ?? [];
  const rooted = (text) => `/${text}`.replaceAll("\\", "/").replace(/^\/+/, "/");
  const isFile = (file) => rooted(foldedStrings[file]).endsWith(rooted(path));
  return (node) => {
    const shown = face(node), row = rows[rowNumber(node)];
    // A scope's path matches where the match begins, not in everything inside.
    if (hits.has(row.scope) && !hits.has(rows[row.parent].scope)) return true;
    if (hits.has(shown.title)) return true;
    if (path === undefined) return hits.has(shown.detail) || hits.has(shown.place);
    return shown.line === Number(number) && isFile(shown.file);
  };
}

function findMatches(query) {
  const isMatch = matcher(query), found = new Set();
  data.faces.forEach((shown, node) => {
    if (!shown) return;
    const { kind, parent } = rows[rowNumber(node)];
    if (FOLDS.includes(kind) || !isMatch(node)) return;
    // One call is one match, however many steps it has.
    const isFoundCall = (n) => ["op", "call"].includes(rows[n].kind)
      && (found.has(2 * n + (node % 2)) || isFoundCall(rows[n].parent));
    if (!isFoundCall(parent)) found.add(node);
  });
  // Hidden reshapes come last.
  return [...found].sort((a, b) => isShown(rowNumber(b)) - isShown(rowNumber(a)));
}

$("search").addEventListener("input", () => {
  const query = folded($("search").value).trim();
  state.matches = query ? findMatches(query) : [];
  currentMatch = -1;
  const count = state.matches.length;
  $("found").textContent = query && (count ? `${count} found; Enter goes to the next` : "none found");
  highlight();
});

$("search").addEventListener("keydown", (event) => {
  const count = state.matches.length;
  if (event.key === "Escape") {
    event.preventDefault(); // which would clear the search
    (items.get(state.chosen) ?? $("graph")).focus({ preventScroll: true });
  } else if (event.key === "Enter" && count && !event.isComposing) {
    currentMatch = event.shiftKey ? (currentMatch > 0 ? currentMatch : count) - 1 : (currentMatch + 1) % count;
    $("found").textContent = `${currentMatch + 1} of ${count}`;
    reveal(state.matches[currentMatch]);
  }
});
