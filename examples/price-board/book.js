// The order book of one instrument, from the subjects SYMBOL/bids and SYMBOL/asks of the topic `books`.
//
// Its publisher sends only the levels that have changed. The broker merges them, so the snapshot is a whole
// book, and both sides of a change come as one batch, so the book is never crossed.

import { digits, find, isSet } from "./page.js";

/** @import { Client, CloudEvent, Feed } from "../../clients/js/millrace.js" */
/** @typedef {{ depth?: number, levels?: Record<string, unknown> }} Side */

const SIDES = ["asks", "bids"];

export class Book {
  /** @type {string | undefined} */
  symbol;
  /** @type {Map<string | undefined, CloudEvent<Side | null>>} */
  #sides = new Map();
  #problem = "";
  #isPainted = true;
  #client;
  /** @type {Feed | undefined} */
  #feed;

  /** @param {Client} client */
  constructor(client) {
    this.#client = client;
  }

  /** @param {string} symbol */
  show(symbol) {
    this.#feed?.close();
    this.symbol = symbol;
    this.#reset("");
    this.#feed = this.#client.feed({
      topic: "books",
      subjects: SIDES.map((side) => `${symbol}/${side}`),
      snapshot: true,
      conflate: true,
      delta: true,
      batches: true,
      onEvent: (/** @type {CloudEvent<Side | null>} */ event) => {
        if (isSet(event.emdelete)) this.#sides.delete(event.subject);
        else this.#sides.set(event.subject, event);
        this.#paintSoon();
      },
      onResync: () => this.#reset(""),
      onError: (error) => this.#reset(error.message),
    });
  }

  /** @param {string} problem */
  #reset(problem) {
    this.#problem = problem;
    this.#sides.clear();
    this.#paintSoon();
  }

  #paintSoon() {
    if (this.#isPainted) requestAnimationFrame(() => this.#paint());
    this.#isPainted = false;
  }

  #paint() {
    this.#isPainted = true;
    const [book, events] = [find("#book"), [...this.#sides.values()]];
    const isMerged = events.every(({ data }) => data?.depth !== undefined);
    const hint = isMerged ? "No order book yet." : "Start the broker with examples/price-board/policy.toml.";
    book.removeAttribute("hidden");
    book.toggleAttribute("data-stale", events.some(({ emstale }) => isSet(emstale)));
    find("h2", book).textContent = this.symbol ?? "";
    find("p", book).textContent = this.#problem || (isMerged && events.length > 0 ? "Order book" : hint);

    const levels = SIDES.map((side) => Object.entries((isMerged && this.#sides.get(`${this.symbol}/${side}`)?.data?.levels) || {}));
    const largest = Math.max(...levels.flat().map(([, size]) => Number(digits(size))));
    for (const [index, side] of SIDES.entries()) {
      const rows = levels[index].sort(([a], [b]) => Number(b) - Number(a)).map(([price, size]) => {
        const row = document.createElement("tr");
        for (const text of [price, digits(size)]) row.insertCell().textContent = text;
        row.style.setProperty("--share", `${(100 * Number(digits(size))) / largest}%`);
        return row;
      });
      find(`.${side}`, book).replaceChildren(...rows);
    }
  }
}
