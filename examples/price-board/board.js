// Shows the newest price of each watched subject of the topic `prices`.
//
// Events only mark a tile as changed, and each frame paints those, so a burst costs one repaint.
// Whatever comes from an event is shown through `textContent`, and so stays text.

import { Client } from "../../clients/js/millrace.js";
import { Book } from "./book.js";
import { digits, find, isSet } from "./page.js";
import { WatchList } from "./watch-list.js";

/** @import { CloudEvent } from "../../clients/js/millrace.js" */
/** @typedef {{ price?: unknown, bid?: unknown, ask?: unknown, open?: unknown }} Quote */

const TRAIL_POINTS = 40;
const percent = new Intl.NumberFormat("en", {
  style: "percent",
  minimumFractionDigits: 2,
  signDisplay: "exceptZero",
});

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
  /** Whether the publisher of the quote has died. */
  isStale = false;
  /** @type {number[]} The latest prices that this page has seen. */
  trail = [];

  /** @param {string} symbol */
  constructor(symbol) {
    this.symbol = symbol;
    this.element = /** @type {HTMLElement} */ (find("li", template.content).cloneNode(true));
    this.write(".symbol", symbol);
    this.element.addEventListener("click", () => select(this));
  }

  /** @param {CloudEvent<Quote | null>} event */
  update({ data, emstale }) {
    this.quote = data ?? {};
    this.isStale = isSet(emstale);
    const price = Number(digits(this.quote.price));
    if (Number.isFinite(price)) this.trail.push(price);
    if (this.trail.length > TRAIL_POINTS) this.trail.shift();
  }

  paint() {
    const { price, bid, ask, open } = this.quote;
    const change = Number(digits(price)) / Number(digits(open)) - 1;
    this.element.toggleAttribute("data-stale", this.isStale);
    this.write(".price", digits(price));
    this.write(".bid", digits(bid));
    this.write(".ask", digits(ask));
    this.write(".change", Number.isFinite(change) ? percent.format(change) : "–");
    this.element.dataset.trend = change > 0 ? "up" : change < 0 ? "down" : "flat";

    const [low, high] = [Math.min(...this.trail), Math.max(...this.trail)];
    const points = this.trail.map((each, index) => [
      (100 * index) / Math.max(this.trail.length - 1, 1),
      high > low ? (100 * (high - each)) / (high - low) : 50,
    ]);
    find("polyline", this.element).setAttribute("points", points.join(" "));
  }

  /**
   * @param {string} selector
   * @param {string} text
   */
  write(selector, text) {
    find(selector, this.element).textContent = text;
  }
}

/** @param {Tile} tile */
function select(tile) {
  document.querySelector("[aria-current]")?.removeAttribute("aria-current");
  tile.element.setAttribute("aria-current", "true");
  book.show(tile.symbol);
}

/** @param {CloudEvent<Quote | null>} event */
function apply(event) {
  const { subject, emdelete, emlate } = event;
  if (subject === undefined || emlate) return;
  updates++;
  if (isSet(emdelete)) return remove(subject);
  const tile = tiles.get(subject) ?? new Tile(subject);
  hasNewTiles ||= !tiles.has(subject);
  tiles.set(subject, tile);
  tile.update(event);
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
  const sorted = [...tiles.values()].sort((a, b) => (a.symbol < b.symbol ? -1 : 1));
  for (const { element } of sorted) {
    if (element === next) next = element.nextElementSibling;
    else board.insertBefore(element, next);
  }
  watchList.suggest(tiles.keys());
  if (sorted.length > 0 && book.symbol === undefined) select(sorted[0]);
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

const client = new Client(new URL("../../ws", location.href), { heartbeat: 1000, backoffMax: 2000, decimals: true });
const book = new Book(client);
const watchList = new WatchList(
  (change) => feed.update(change),
  () => [...tiles.keys()].filter((symbol) => !watchList.has(symbol)).forEach(remove),
);
const feed = client.feed({
  topic: "prices",
  subjects: watchList.entries,
  snapshot: true,
  conflate: true,
  delta: true,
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

setInterval(() => {
  find("#count").textContent = tiles.size.toLocaleString("en");
  find("#rate").textContent = updates.toLocaleString("en");
  updates = 0;
}, 1000);
