// Places the visible rows and links, by the same rules as layout.py.
const THINNEST = 0.8, THICKEST = { [FLOW]: 3, [SAVED]: 11, [GIVEN]: THINNEST };

// `shownBy` gives, for each row, the shut row that is drawn for it. It is -1 for an open row.
function stackRows() {
  const { height, gap, inset, header, margin, top } = sizes;
  const tops = new Map(), frames = [], unfinished = [];
  const shownBy = new Int32Array(rows.length).fill(-1);
  let y = top, n = 1;
  while (n < rows.length || unfinished.length) {
    if (unfinished.length && rows[unfinished.at(-1).n].end <= n) {
      unfinished.pop().bottom = y - gap + inset;
      y += inset;
    } else if (!isShown(n)) {
      n = rows[n].end;
    } else if (state.opened.has(n)) {
      frames.push({ n, level: unfinished.length, top: y - inset });
      unfinished.push(frames.at(-1));
      y += header;
      n += 1;
    } else {
      tops.set(n, y);
      shownBy.fill(n, n, rows[n].end);
      y += height + gap;
      n = rows[n].end;
    }
  }
  return { tops, frames, shownBy, bottom: y - gap + margin };
}

// Links between two visible nodes become one, of the lowest kind, with each buffer counted once.
function visibleLinks(shownBy, ranks) {
  const links = new Map();
  const shownAs = (node) => (isShown(rowNumber(node)) ? 2 * shownBy[rowNumber(node)] + (node % 2) : -1);
  for (const list of state.reshapes ? [data.links] : [data.links, data.bridges]) {
    for (let i = 0; i < list.length; i += 5) {
      const source = shownAs(list[i]), target = shownAs(list[i + 1]), kind = list[i + 2];
      if (source === target || !ranks.has(source) || !ranks.has(target)) continue;
      const key = source * 2 * rows.length + target;
      if (!links.has(key) || kind < links.get(key).kind) links.set(key, { source, target, kind, buffers: new Map() });
      const link = links.get(key), buffer = list[i + 3], bytes = list[i + 4];
      if (kind === link.kind) link.buffers.set(buffer, Math.max(bytes, link.buffers.get(buffer) ?? 0));
    }
  }
  const heaviest = [1, 1, 1];
  for (const link of links.values()) {
    link.bytes = [...link.buffers.values()].reduce((sum, bytes) => sum + bytes, 0);
    heaviest[link.kind] = Math.max(heaviest[link.kind], link.bytes);
  }
  for (const link of links.values()) {
    link.thickness = THINNEST + (THICKEST[link.kind] - THINNEST) * Math.sqrt(link.bytes / heaviest[link.kind]);
  }
  return [...links.values()];
}

// Links that skip rows run in lanes outside their column, the shortest innermost.
function assignLanes(links, ranks) {
  const spans = new Map(), lanes = new Map(), columns = [[], []];
  for (const { source, target } of links) {
    const from = ranks.get(source), to = ranks.get(target);
    if (isBackward(source) !== isBackward(target) || Math.abs(from - to) <= 1) continue;
    const [low, high] = spans.get(source) ?? [from, from];
    spans.set(source, [Math.min(low, to), Math.max(high, to)]);
  }
  const length = ([low, high]) => high - low;
  const order = [...spans].sort(([a, spanA], [b, spanB]) => length(spanA) - length(spanB) || a - b);
  for (const [source, [low, high]] of order) {
    const taken = columns[source % 2];
    let free = taken.findIndex((runs) => runs.every(([start, stop]) => stop <= low || high <= start));
    if (free < 0) free = taken.push([]) - 1;
    taken[free].push([low, high]);
    lanes.set(source, free);
  }
  return { lanes, laneCounts: columns.map((taken) => taken.length) };
}

function pathOf({ source, target }, boxes, ranks, lanes) {
  const { width, height, lane, indent } = sizes, half = height / 2;
  const [x0, y0] = boxes.get(source), [x1, y1] = boxes.get(target), goesDown = y0 < y1;
  if (isBackward(source) !== isBackward(target)) {
    return x0 < x1 ? [[x0 + width, y0 + half], [x1, y1 + half]] : [[x0, y0 + half], [x1 + width, y1 + half]];
  }
  if (Math.abs(ranks.get(source) - ranks.get(target)) === 1) {
    const x = x0 + indent / 2;
    return goesDown ? [[x, y0 + height], [x, y1]] : [[x, y0], [x, y1 + height]];
  }
  const distance = (lanes.get(source) + 1.6) * lane;
  const [edge, x] = isBackward(source) ? [x0 + width, x0 + width + distance] : [x0, x0 - distance];
  const shift = goesDown ? half / 3 : -half / 3, start = y0 + half + shift, stop = y1 + half - shift;
  return [[edge, start], [x, start], [x, stop], [edge, stop]];
}

function layOut() {
  const { width, middle, lane, inset, margin } = sizes;
  const { tops, frames, shownBy, bottom } = stackRows();
  // A node's rank is its position in its column.
  const ranks = new Map(), counts = [0, 0];
  for (const n of tops.keys()) {
    for (const node of [2 * n, 2 * n + 1]) if (data.faces[node]) ranks.set(node, counts[node % 2]++);
  }
  const links = visibleLinks(shownBy, ranks), { lanes, laneCounts } = assignLanes(links, ranks);
  const border = margin + inset * frames.reduce((most, frame) => Math.max(most, frame.level + 1), 0);
  const left = border + (laneCounts[0] + 1) * lane, columns = [left, left + width + middle];
  const total = columns[twoSided ? 1 : 0] + width + (laneCounts[1] + 1) * lane + border;
  const boxes = new Map([...ranks.keys()].map((node) => [node, [columns[node % 2], tops.get(rowNumber(node))]]));
  for (const link of links) link.points = pathOf(link, boxes, ranks, lanes);
  return { boxes, frames, links, shownBy, columns, width: total, height: bottom };
}
