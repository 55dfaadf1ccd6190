"use strict";
// Draws the two graphs side by side, a layer to a row. Only the rows near the viewport are in the
// document, so a large graph costs no more than a small one. Text goes in through textContent.

const { rows, remaining, times } = JSON.parse(document.getElementById("data").textContent);
const measured = times.map((side) => new Map(Object.entries(side))); // milliseconds, by node
const slowest = times.flatMap(Object.values).reduce((a, b) => Math.max(a, b), 0);

const SIDES = ["before", "after"];
const PITCH = 38; // from one line to the next
const HEIGHT = 26; // of a box
const TOP = 12;
const GUTTER = 76; // as --gutter in the style sheet
const LANE = 7;
const LANES = 8;
const OVERSCAN = 100; // lines that are drawn beyond each end of the viewport
const SHORTEST_FOLD = 3;
const LAYOUTS = { first: "channels first", last: "channels last", other: "another order" };

const scroller = document.getElementById("scroller");
const canvas = document.getElementById("canvas");
const foldMenu = document.getElementById("fold");
const sheets = [...canvas.querySelectorAll("svg")];

const opened = new Set(); // rows that the reader has unfolded
let selected = null; // { row, side }
let lines = []; // each is { first, count }: one row, or a fold of several
let lineOf = []; // for each row
let edges = []; // for each side
let drawn = { from: 0, to: 0 };

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children); // a string becomes a text node
  return made;
}

const boxAt = ({ row, side }) => rows[row].boxes[side];
const timeOf = (box, side) =>
  box && box.op !== "input" && box.op !== "output" ? measured[side]?.get(box.name) : undefined;
const timeText = (ms) => (ms ? `${Number(ms.toPrecision(3))} ms` : "");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const topOf = (line) => TOP + line * PITCH;

// Folding

function shownRows() {
  const shown = new Set(opened);
  const withNeighbours = (row) => [row - 1, row, row + 1].forEach((each) => shown.add(each));
  const hasScopes = rows.some((row, index) => index > 0 && !row.boxes);
  rows.forEach((row, index) => {
    if (foldMenu.value === "nothing" || !row.boxes) shown.add(index);
    else if (foldMenu.value === "unchanged" && row.changed) withNeighbours(index);
    if (row.boxes?.some((box, side) => timeOf(box, side) > slowest / 4)) shown.add(index);
  });
  for (const row of remaining) {
    withNeighbours(row);
    boxAt({ row, side: 1 }).blockers.forEach((blocker) => shown.add(blocker));
  }
  return { shown, start: hasScopes ? 0 : 1 }; // a lone main graph needs no title
}

function foldRows() {
  const { shown, start } = shownRows();
  lines = [];
  lineOf = [];
  for (let first = start; first < rows.length; ) {
    let count = 0;
    while (first + count < rows.length && !shown.has(first + count)) count++;
    if (count < SHORTEST_FOLD) count = 1;
    for (let row = first; row < first + count; row++) lineOf[row] = lines.length;
    lines.push({ first, count });
    first += count;
  }
}

// Edges

/** An edge with nothing in its way runs straight down. The others get a lane in the gutter. */
function routeEdges(side) {
  const straight = [];
  const detours = new Map(); // from a line, to the lines that it feeds
  let previous = -1;
  lines.forEach(({ first, count }, line) => {
    const boxes = rows.slice(first, first + count).map((row) => row.boxes?.[side]).filter(Boolean);
    for (const from of new Set(boxes.flatMap((box) => box.sources.map((row) => lineOf[row])))) {
      if (from === previous) straight.push({ from, to: line });
      else if (from !== line) detours.set(from, [...(detours.get(from) ?? []), line]);
    }
    if (boxes.length || count > 1) previous = line;
  });
  const bundles = [...detours].map(([from, targets]) => ({ from, to: targets.at(-1), targets }));
  const busyUntil = Array(LANES).fill(-1);
  for (const bundle of bundles.sort((a, b) => a.to - b.to || b.from - a.from)) {
    const free = busyUntil.findIndex((until) => until <= bundle.from);
    bundle.lane = free < 0 ? LANES - 1 : free;
    busyUntil[bundle.lane] = bundle.to;
  }
  return [...straight, ...bundles];
}

function drawEdges(side) {
  let strokes = "";
  let arrows = "";
  for (const { from, to, targets, lane } of edges[side]) {
    if (to < drawn.from || from > drawn.to) continue;
    if (!targets) {
      strokes += `M${GUTTER + 30} ${topOf(from) + HEIGHT}V${topOf(to) - 4}`;
      arrows += `M${GUTTER + 30} ${topOf(to)}l-3.5 -6h7z`;
      continue;
    }
    const x = GUTTER - 14 - lane * LANE;
    strokes += `M${GUTTER} ${topOf(from) + HEIGHT - 8}H${x + 5}q-5 0 -5 5V${topOf(to) + 3}`;
    for (const y of targets.map((target) => topOf(target) + 8)) {
      strokes += `M${x} ${y - 5}q0 5 5 5H${GUTTER - 4}`;
      arrows += `M${GUTTER} ${y}l-6 -3.5v7z`;
    }
  }
  const sheet = sheets[side];
  const path = (className, d) => {
    const made = document.createElementNS(sheet.namespaceURI, "path");
    made.setAttribute("class", className);
    made.setAttribute("d", d);
    return made;
  };
  sheet.replaceChildren(path("", strokes), path("arrow", arrows));
}

// Boxes

/** Scoped names differ at their ends, so the style sheet cuts them at their start. */
const nameElement = (name) => element("span", "name", element("bdi", "", name));

function boxElement(place) {
  const box = boxAt(place);
  const made = element(
    "button",
    `box ${SIDES[place.side]} ${box.mark ?? box.layout}`,
    element("b", "", box.op),
    nameElement(box.name),
    element("span", "shape", box.shape),
  );
  if (box.op === "input" || box.op === "output") made.classList.add(box.op);
  const ms = timeOf(box, place.side);
  if (ms) {
    made.classList.add("timed");
    made.style.setProperty("--heat", `${(100 * ms) / slowest}%`);
    made.append(element("span", "time", timeText(ms)));
  }
  made.title = box.name;
  Object.assign(made.dataset, place);
  made.onclick = () => select(place);
  return made;
}

function foldElement({ first, count }) {
  const inside = rows.slice(first, first + count);
  const removed = inside.filter((row) => row.boxes[0]?.mark === "removed").length;
  const what = inside.some((row) => row.changed) ? "layer" : "unchanged layer";
  const detail = removed ? `, with ${counted(removed, "removed Transpose")}` : "";
  const made = element("button", "fold", counted(count, what) + detail);
  made.title = "Click to unfold";
  made.onclick = () => {
    inside.forEach((_, offset) => opened.add(first + offset));
    arrange();
  };
  return made;
}

function lineElements(line) {
  const row = rows[line.first];
  if (line.count > 1) return [foldElement(line)];
  if (!row.boxes) return [element("div", "title", row.title)];
  return row.boxes.flatMap((box, side) => (box ? [boxElement({ row: line.first, side })] : []));
}

function draw(force) {
  const first = Math.floor(scroller.scrollTop / PITCH);
  const last = Math.min(lines.length, first + Math.ceil(scroller.clientHeight / PITCH) + 1);
  if (!force && first >= drawn.from && last <= drawn.to) return;
  drawn = { from: Math.max(0, first - OVERSCAN), to: Math.min(lines.length, last + OVERSCAN) };
  const parts = [];
  for (let line = drawn.from; line < drawn.to; line++) {
    for (const part of lineElements(lines[line])) {
      Object.assign(part.style, { top: `${topOf(line)}px`, height: `${HEIGHT}px` });
      parts.push(part);
    }
  }
  document.getElementById("boxes").replaceChildren(...parts);
  SIDES.forEach((_, side) => drawEdges(side));
  highlight();
}

function arrange() {
  foldRows();
  edges = SIDES.map((_, side) => routeEdges(side));
  canvas.style.height = `${topOf(lines.length)}px`;
  draw(true);
}

// Selection

function highlight() {
  const blockers = selected ? (boxAt(selected).blockers ?? []) : [];
  for (const made of canvas.querySelectorAll(".box")) {
    const row = Number(made.dataset.row);
    const onSide = Number(made.dataset.side) === selected?.side;
    made.classList.toggle("selected", onSide && row === selected.row);
    made.classList.toggle("blocking", onSide && blockers.includes(row));
  }
}

function describe(place) {
  const box = boxAt(place);
  const heading = box.mark ? `Transpose ${box.mark}, ${box.size}` : box.op;
  const facts = box.facts ?? [["Shape", box.shape], ["Layout", LAYOUTS[box.layout]]];
  const time = timeText(timeOf(box, place.side));
  const entries = [["Name", box.name], ["Time", time], ...facts].filter(([, text]) => text);
  const cells = entries.flatMap(([label, text, name]) => [
    element("dt", "", label),
    element("dd", /^(--|\[)/.test(text) ? "code" : "", text, element("small", "", name ?? "")),
  ]);
  document
    .getElementById("detail")
    .replaceChildren(element("h2", box.mark ?? box.layout, heading), element("dl", "", ...cells));
}

/** A Transpose that stays is explained by the one that stands for it afterwards. */
function select(place) {
  const { successor } = boxAt(place);
  selected = successor === undefined ? place : { row: successor, side: 1 };
  describe(selected);
  highlight();
  reveal(selected.row);
}

function reveal(row) {
  const offset = topOf(lineOf[row]) - scroller.scrollTop;
  if (offset >= 0 && offset + HEIGHT <= scroller.clientHeight) return;
  scroller.scrollTop += offset - scroller.clientHeight / 2;
  draw(false);
}

function listRemaining() {
  for (const row of remaining) {
    const place = { row, side: 1 };
    const { size, name } = boxAt(place);
    const entry = element("button", "", element("b", "", size), nameElement(name));
    entry.onclick = () => select(place);
    document.getElementById("remaining").append(entry);
  }
}

foldMenu.onchange = () => {
  opened.clear();
  arrange();
  if (selected) reveal(selected.row);
};
scroller.onscroll = window.onresize = () => draw(false);
if (slowest) document.getElementById("legend").append(element("li", "timed", "measured time"));
listRemaining();
arrange();
