// Shows the newest price of every subject of the topic `prices`.
//
// Events only mark a tile as changed, and each frame paints those, so a burst costs one repaint.
// Whatever comes from an event is shown through `textContent`, and so stays text.

import { Client, Decimal } from "../../clients/js/millrace.js";

/** @import { CloudEvent } from "../../clients/js/millrace.js" */
/** @typedef {{ price?: unknown, bid?: unknown, ask?: unknown, open?: unknown }} Quote */

const TRAIL_POINTS = 40;
const money = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const percent = new Intl.NumberFormat("en", {
  style: "percent",
  minimumFractionDigits: 2,
  signDisplay: "exceptZero",
});

const search = /** @type {HTMLInputElement} */ (find("#search"));
const template = /** @type {HTMLTemplateElement} */ (find("#tile"));

/** @type {Map<string, Tile>} */
const tiles = new Map();
/** @type {Set<Tile>} */
const changed = new Set();
let hasNewTiles = false;
let updates = 0;

class Tile {
  /** @type {Quote} */
  quote = {};
  /** @type {number[]} The latest prices that this page has seen. */
  trail = [];

  /** @param {string} symbol */
  constructor(symbol) {
    this.symbol = symbol;
    this.element = /** @type {HTMLElement} */ (find("li", template.content).cloneNode(true));
    this.write(".symbol", symbol);
    this.applySearch();
  }

  /** @param {Quote} quote */
  update(quote) {
    const [price, bid, ask, open] = [quote.price, quote.bid, quote.ask, quote.open].map(approximate);
    this.quote = { price, bid, ask, open };
    if (typeof price === "number") this.trail.push(price);
    if (this.trail.length > TRAIL_POINTS) this.trail.shift();
  }

  paint() {
    const { price, bid, ask, open } = this.quote;
    const change = typeof price === "number" && typeof open === "number" ? price / open - 1 : NaN;
    this.write(".price", format(money, price));
    this.write(".bid", format(money, bid));
    this.write(".ask", format(money, ask));
    this.write(".change", format(percent, change));
    this.element.dataset.trend = change > 0 ? "up" : change < 0 ? "down" : "flat";

    const [low, high] = [Math.min(...this.trail), Math.max(...this.trail)];
    const points = this.trail.map((each, index) => [
      (100 * index) / Math.max(this.trail.length - 1, 1),
      high > low ? (100 * (high - each)) / (high - low) : 50,
    ]);
    find("polyline", this.element).setAttribute("points", points.join(" "));
  }

  applySearch() {
    this.element.hidden = !this.symbol.toLowerCase().includes(search.value.trim().toLowerCase());
  }

  /**
   * @param {string} selector
   * @param {string} text
   */
  write(selector, text) {
    find(selector, this.element).textContent = text;
  }
}

/**
 * @param {string} selector
 * @param {ParentNode} parent
 */
function find(selector, parent = document) {
  const element = parent.querySelector(selector);
  if (!element) throw new Error(`the page has no ${selector}`);
  return element;
}

/** @param {unknown} value The board shows two places, for which a double is exact enough. */
function approximate(value) {
  return typeof value === "bigint" || value instanceof Decimal ? Number(value) : value;
}

/**
 * @param {Intl.NumberFormat} style
 * @param {unknown} value
 */
function format(style, value) {
  return typeof value === "number" && Number.isFinite(value) ? style.format(value) : "–";
}

/** @param {CloudEvent<Quote | null>} event */
function apply({ subject, data, emdelete, emlate }) {
  if (subject === undefined || emlate) return;
  updates++;
  if (String(emdelete) === "true") return remove(subject);
  const tile = tiles.get(subject) ?? new Tile(subject);
  hasNewTiles ||= !tiles.has(subject);
  tiles.set(subject, tile);
  tile.update(data ?? {});
  // While a snapshot comes in, painting would only slow it down.
  if (changed.size === 0 && document.body.dataset.state === "live") requestAnimationFrame(paint);
  changed.add(tile);
}

/** @param {string} symbol */
function remove(symbol) {
  tiles.get(symbol)?.element.remove();
  tiles.delete(symbol);
}

function paint() {
  for (const tile of changed) tile.paint();
  changed.clear();
  if (!hasNewTiles) return;
  hasNewTiles = false;
  const board = find("#board");
  let next = board.firstElementChild;
  for (const { element } of [...tiles.values()].sort((a, b) => (a.symbol < b.symbol ? -1 : 1))) {
    if (element === next) next = element.nextElementSibling;
    else board.insertBefore(element, next);
  }
}

/**
 * @param {"syncing" | "live" | "stale"} state
 * @param {string} label
 */
function show(state, label, warning = "") {
  // Paint first, so that an old price is never shown under the word "Live".
  paint();
  document.body.dataset.state = state;
  find("#state").textContent = label;
  find("#warning").textContent = warning;
}

new Client(new URL("../../ws", location.href), { heartbeat: 1000, backoffMax: 2000 }).feed({
  topic: "prices",
  snapshot: true,
  conflate: true,
  onEvent: apply,
  onLive: () => show("live", "Live"),
  onStale() {
    const since = new Date().toLocaleTimeString();
    show("stale", "Stale", `These prices are not current. Reconnecting since ${since}.`);
  },
  onResync() {
    for (const symbol of tiles.keys()) remove(symbol);
    show("syncing", "Loading");
  },
  onError: (error) => show("stale", "Stopped", `The broker ended the feed: ${error.message}`),
});

search.addEventListener("input", () => tiles.forEach((tile) => tile.applySearch()));

setInterval(() => {
  find("#count").textContent = tiles.size.toLocaleString("en");
  find("#rate").textContent = updates.toLocaleString("en");
  updates = 0;
}, 1000);
