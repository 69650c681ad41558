// The side panel: the chosen node's source or else the rankings, and links from the reports.
const MOST_RANKED = 8, CONTEXT_LINES = 3;

function addLink(parent, node, text = undefined) {
  const link = add(parent, "a", { href: "#" }, text);
  link.addEventListener("click", (event) => {
    event.preventDefault();
    reveal(node, { focus: true });
  });
  return link;
}

// What each row keeps or, in a picture without a backward pass, what its calls give out.
// There a call counts once, since its inner steps may be views of its operands.
const isWeighed = (n) => (twoSided ? !rows[n].opens : rows[n].kind === "op" && rows[rows[n].parent].kind !== "op");
const weights = rows.map((row, n) => {
  if (twoSided) return row.saved;
  return isWeighed(n) && !row.reshape && data.faces[2 * n] ? face(2 * n).bytes : 0;
});
if (!twoSided) for (let n = rows.length - 1; n > 0; n--) weights[rows[n].parent] += weights[n];

// Sums the weights of the rows inside row `outer` by key. Each sum leads to its heaviest row.
function ranked(outer, keyOf) {
  const sums = new Map();
  for (let n = outer + 1; n < rows[outer].end; n++) {
    const key = weights[n] && keyOf(n);
    if (!key) continue;
    const sum = sums.get(key) ?? { bytes: 0, n };
    sums.set(key, { bytes: sum.bytes + weights[n], n: weights[n] > weights[sum.n] ? n : sum.n });
  }
  return [...sums.values()].sort((a, b) => b.bytes - a.bytes);
}

function lineKey(n) {
  if (!isWeighed(n) || !data.faces[2 * n]) return undefined;
  const { file, line } = face(2 * n);
  return line && `${file}:${line}`;
}

// The node of the call that the user wrote, in place of one of its inner steps.
function callOf(n) {
  const { parent } = rows[n];
  return ["op", "call"].includes(rows[parent].kind) ? callOf(parent) : firstNode(n);
}

function addRanking(panel, id, title, entries, describe) {
  if (!entries.length) return;
  add(panel, "h2", {}, title);
  const list = add(panel, "ol", { id, class: "ranking" });
  for (const { bytes, n } of entries.slice(0, MOST_RANKED)) {
    const { node, name, code } = describe(n), share = `${Math.round((100 * bytes) / weights[0])}%`;
    const link = addLink(add(list, "li"), node);
    link.style.setProperty("--share", share);
    add(link, "span", { class: "amount" }, formatBytes(bytes));
    add(link, "span", { class: "amount" }, share);
    add(link, "span", { class: "name" }, name);
    if (code) add(link, "code", {}, code.trim());
  }
}

function addRankings(panel, outer) {
  const verb = twoSided ? "keep" : "compute", inside = outer ? " in it" : "";
  addRanking(panel, "lines", `Lines${inside} that ${verb} most`, ranked(outer, lineKey), (n) => {
    const { file, line } = face(2 * n);
    return { node: callOf(n), name: formatPlace(file, line), code: data.sources[file]?.[line] };
  });
  // A group may hold only some turns of a repeat, so there each scope goes by its own name.
  const ownName = ({ kind, scope, rankedAs }) => (kind === "call" ? rankedAs.split("/").at(-1) : scope);
  const nameOf = (n) => rows[n].rankedAs && (outer ? ownName(rows[n]) : rows[n].rankedAs);
  addRanking(panel, "scopes", `Scopes and calls${inside} that ${verb} most`, ranked(outer, nameOf), (n) => (
    { node: firstNode(n), name: nameOf(n) }
  ));
}

function addFaults(panel) {
  if (!faults.length) return;
  add(panel, "h2", {}, "At fault");
  for (const { n, name, verdict, file, line } of faults) {
    const entry = add(panel, "p", { class: "faults" });
    addLink(entry, firstNode(n), `${name} at ${formatPlace(file, line)}`);
    entry.append(` (${verdict})`);
  }
}

function addSource(panel, { file, line }) {
  const source = data.sources[file];
  if (source?.[line] === undefined) return;
  const listing = add(panel, "div", { id: "source", class: "listing" });
  for (let number = line - CONTEXT_LINES; number <= line + CONTEXT_LINES; number++) {
    if (number in source) add(listing, number === line ? "mark" : "div", {}, `${String(number).padStart(4)}  ${source[number]}`);
  }
}

function showDetails(node) {
  const panel = $("details");
  panel.replaceChildren();
  panel.parentElement.scrollTop = 0;
  if (node < 0) {
    addFaults(panel);
    addRankings(panel, 0);
    return;
  }
  const shown = face(node), n = rowNumber(node), row = rows[n];
  add(panel, "button", { id: "back" }, "← Ranking").addEventListener("click", returnToRanking);
  add(panel, "h2", {}, shown.title);
  const facts = [
    shown.detail, shown.numbers, row.scope && `in ${row.scope}`,
    row.saved && `keeps ${formatBytes(row.saved)} for the backward pass`,
    shown.line && `${strings[shown.file]}:${shown.line}`,
  ];
  for (const fact of facts.filter(Boolean)) add(panel, "p", {}, fact);
  addSource(panel, shown);
  if (row.opens && row.kind !== "op") addRankings(panel, n);
}

// Each place in a report, such as model.py:12, links to the fault there or to what it keeps.
function linkReports() {
  const keepers = ranked(0, lineKey).map(({ n }) => ({ ...face(2 * n), node: callOf(n) }));
  for (const element of document.querySelectorAll(".report > div, .report td")) {
    const text = element.textContent;
    // A finding has its operation's name in backticks, and links to nothing but that.
    const named = faults.filter(({ name }) => text.includes(`\`${name}\``));
    const targets = named.length ? named.map((fault) => ({ ...fault, node: firstNode(fault.n) })) : keepers;
    if (!named.length && text.includes("`")) continue;
    for (const { file, line, node } of targets) {
      const place = [`${strings[file]}:${line}`, formatPlace(file, line)].find((each) => hasPlace(text, each));
      if (!place) continue;
      const start = text.indexOf(place);
      element.replaceChildren(text.slice(0, start));
      addLink(element, node, place);
      element.append(text.slice(start + place.length));
      break;
    }
  }
}

// Whether it stands by itself: model.py:1 is not in model.py:12, nor in my_model.py:1.
function hasPlace(text, place) {
  const start = text.indexOf(place);
  return start >= 0 && /^\s?$/.test(text.charAt(start - 1)) && !/\d/.test(text.charAt(start + place.length));
}
