// Tables that stay current, and the few lines of DOM that all views share.
//
// Whatever comes from the broker is shown through `textContent`, and so stays text. A row keeps its
// element from one refresh to the next, so focus, a selection or a click in progress survives it.

import { explain, list } from "./api.js";

/** @import { Query } from "./api.js" */
/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {"name" | "number" | "bar" | "code" | "actions"} [kind] Its class in console.css.
 * @property {(row: Row) => string} [text]
 * @property {(row: Row) => number} [share] How much of a bar is filled, from 0 to 1.
 * @property {(row: Row) => boolean} [isAlarming]
 * @property {(row: Row) => Node[]} [nodes] In place of text; made once for each row.
 */

const PAGE_ROWS = 100;

/** @template Row */
export class Table {
  #columns;
  #key;
  #body = element("tbody");
  #note = element("p");
  /** @type {Map<string, HTMLTableRowElement>} */
  #lines = new Map();

  /**
   * @param {Element} panel
   * @param {(row: Row) => unknown} key Tells rows apart, as JSON.
   * @param {Column<Row>[]} columns
   */
  constructor(panel, key, columns) {
    this.#columns = columns;
    this.#key = key;
    const titles = columns.map(({ title, kind = "" }) => element("th", { className: kind }, title));
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...titles)), this.#body);
    panel.append(element("div", { className: "rows" }, table, this.#note));
  }

  /**
   * @param {Row[]} rows
   * @param {string} whenEmpty
   */
  show(rows, whenEmpty) {
    const wanted = new Map(rows.map((row) => [JSON.stringify(this.#key(row)), row]));
    for (const [key, line] of this.#lines) {
      if (wanted.has(key)) continue;
      line.remove();
      this.#lines.delete(key);
    }
    let next = this.#body.firstElementChild;
    for (const [key, row] of wanted) {
      const line = this.#lines.get(key) ?? this.#make(row);
      this.#lines.set(key, line);
      this.#columns.forEach((column, index) => fill(line.cells[index], column, row));
      if (line === next) next = line.nextElementSibling;
      else this.#body.insertBefore(line, next);
    }
    this.#note.textContent = whenEmpty;
    this.#note.hidden = rows.length > 0;
  }

  /** @param {Row} row */
  #make(row) {
    const cells = this.#columns.map(({ kind = "", nodes }) => element("td", { className: kind }, ...(nodes?.(row) ?? [])));
    return element("tr", {}, ...cells);
  }
}

/**
 * @template Row
 * @param {HTMLElement} cell
 * @param {Column<Row>} column
 * @param {Row} row
 */
function fill(cell, column, row) {
  const text = column.text?.(row);
  if (text !== undefined && text !== cell.textContent) {
    cell.textContent = text;
    if (column.kind === "name") cell.title = text;
  }
  if (column.share) cell.style.setProperty("--share", String(column.share(row) || 0));
  if (column.isAlarming) cell.classList.toggle("alarming", column.isAlarming(row));
}

/**
 * One of the API's listings, a page at a time, narrowed by the panel's search field if it has one.
 *
 * @template Row
 */
export class Listing {
  /** @type {Row[]} */
  rows = [];
  #source;
  #table;
  #search;
  /** @type {string[]} The `after` of each page that was turned to. */
  #trail = [];
  /** @type {string | undefined} */
  #next;
  #turn = 0;
  #back = button("Previous", () => this.#go(this.#trail.slice(0, -1)));
  #forward = button("Next", () => this.#next && this.#go([...this.#trail, this.#next]));
  #pager = element("div", { className: "pager", hidden: true }, this.#back, this.#forward);

  /**
   * @param {Element} panel
   * @param {{ path: string, query?: Query, whenEmpty: string, key: (row: Row) => unknown }} source
   * @param {Column<Row>[]} columns
   */
  constructor(panel, source, columns) {
    this.#source = source;
    this.#table = new Table(panel, source.key, columns);
    this.#search = panel.querySelector("input");
    this.#search?.addEventListener("input", () => this.#go([]));
    panel.append(this.#pager);
  }

  async refresh() {
    const turn = ++this.#turn;
    const { path, query, whenEmpty } = this.#source;
    const place = { topic: this.#search?.value, after: this.#trail.at(-1), max: PAGE_ROWS };
    const page = await list(path, { ...place, ...query }).then(
      (page) => ({ ...page, note: this.#trail.length > 0 ? "There are no more." : whenEmpty }),
      (error) => ({ rows: [], next: undefined, note: `Not available: ${explain(error)}.` }),
    );
    // A slow answer must not replace that to a later question.
    if (turn === this.#turn) this.#show(page);
  }

  reset() {
    this.#turn++;
    this.#trail = [];
    this.#show({ rows: [], next: undefined, note: "" });
  }

  /** @param {string[]} trail */
  #go(trail) {
    this.#trail = trail;
    this.#next = undefined;
    this.refresh();
  }

  /** @param {{ rows: Row[], next: string | undefined, note: string }} page */
  #show({ rows, next, note }) {
    this.rows = rows;
    this.#next = next;
    this.#table.show(rows, note);
    this.#back.disabled = this.#trail.length === 0;
    this.#forward.disabled = next === undefined;
    this.#pager.hidden = this.#back.disabled && this.#forward.disabled;
  }
}

/**
 * @template {Element} [Found=HTMLElement]
 * @param {string} selector
 * @param {new () => Found} [type]
 * @returns {Found}
 */
export function find(selector, type) {
  const found = document.querySelector(selector);
  if (!(found instanceof (type ?? HTMLElement))) throw new Error(`the page has no ${selector}`);
  return /** @type {Found} */ (found);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {{ className?: string, hidden?: boolean }} properties
 * @param {(Node | string)[]} children A string becomes a text node.
 */
export function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children);
  return made;
}

/**
 * @param {string} label
 * @param {() => void} onClick
 */
export function button(label, onClick) {
  const made = element("button", {}, label);
  made.addEventListener("click", onClick);
  return made;
}
