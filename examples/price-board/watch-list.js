// The list of watched instruments. The page's address keeps it, and an empty list means all.

import { find } from "./page.js";

/** @import { FeedUpdate } from "../../clients/js/millrace.js" */

const ALL = ">";
const SUGGESTIONS_MAX = 1000;

export class WatchList {
  entries = new Set(new URLSearchParams(location.search).getAll("watch"));
  #input = /** @type {HTMLInputElement} */ (find("#watch input"));
  /** @type {Set<string>} */
  #suggested = new Set();
  /** Each edit builds on the list that the last has left. */
  #lastEdit = Promise.resolve();
  #update;
  #onChange;

  /**
   * @param {(change: FeedUpdate) => Promise<void>} update
   * @param {() => void} onChange
   */
  constructor(update, onChange) {
    this.#update = update;
    this.#onChange = onChange;
    if (this.entries.size === 0) this.entries.add(ALL);
    this.#input.addEventListener("input", () => this.#input.setCustomValidity(""));
    find("#watch").addEventListener("submit", (event) => {
      event.preventDefault();
      const added = this.#input.value.split(",").map((entry) => entry.trim());
      this.#input.value = "";
      this.#edit((entries) => [...entries, ...added].filter(Boolean));
    });
    this.#paint();
  }

  /** @param {string} subject */
  has(subject) {
    const tokens = subject.split("/");
    return [...this.entries].some((entry) => {
      const parts = entry.split("/");
      const fits = parts.at(-1) === ">" ? tokens.length >= parts.length : tokens.length === parts.length;
      return fits && parts.every((part, index) => [">", "*", tokens[index]].includes(part));
    });
  }

  /** @param {Iterable<string>} symbols */
  suggest(symbols) {
    for (const symbol of symbols) {
      if (this.#suggested.has(symbol) || this.#suggested.size >= SUGGESTIONS_MAX) continue;
      this.#suggested.add(symbol);
      find("#symbols").append(new Option(symbol));
    }
  }

  /** @param {(entries: string[]) => string[]} edit */
  #edit(edit) {
    const apply = async () => {
      const edited = edit(this.#named());
      const next = new Set(edited.length > 0 ? edited : [ALL]);
      const remove = [...this.entries].filter((entry) => !next.has(entry));
      await this.#update({ add: [...next].filter((entry) => !this.entries.has(entry)), remove });
      this.entries = next;
      history.replaceState(null, "", `?${new URLSearchParams(this.#named().map((entry) => ["watch", entry]))}`);
      this.#paint();
      this.#onChange();
    };
    this.#lastEdit = this.#lastEdit.then(apply).catch((error) => {
      this.#input.setCustomValidity(error.message);
      this.#input.reportValidity();
    });
  }

  #named() {
    return [...this.entries].filter((entry) => entry !== ALL);
  }

  #paint() {
    const buttons = this.#named().map((entry) => {
      const onclick = () => this.#edit((entries) => entries.filter((other) => other !== entry));
      return Object.assign(document.createElement("button"), { textContent: entry, title: "Stop watching", onclick });
    });
    find("#watched").replaceChildren(...(buttons.length > 0 ? buttons : ["Watching all"]));
  }
}
