// Shows numbers: one as text with its unit, and many as a line over time.
//
// NaN stands for "not known". It reads as a dash and leaves a gap in a line, never a zero.

/** @typedef {(value: number) => string} Format */
/** @typedef {{ label: string, tone: "good" | "calm" | "warning" }} Series */

/** A chart opens on the last minute, and widens as it learns more. */
const SPAN_MIN_MS = 60_000;
const SPAN_MAX_MS = 300_000;

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/**
 * @param {[size: number, suffix: string][]} units Smallest first.
 * @returns {Format}
 */
const scaled = (...units) => (value) => {
  if (!Number.isFinite(value)) return "–";
  if (value === 0) return "0";
  // Rounded first, so that 999.9 kB becomes 1 MB.
  const [size, suffix] = units.filter(([size]) => Number(value.toPrecision(3)) >= size).at(-1) ?? units[0];
  return brief.format(value / size) + suffix;
};

/** @type {Format} */
export const count = (value) => (Number.isFinite(value) ? whole.format(value) : "–");
/** @type {Format} */
export const percent = (share) => (Number.isFinite(share) ? `${whole.format(100 * share)}%` : "–");
export const compact = scaled([1, ""], [1e3, "k"], [1e6, "M"], [1e9, "G"]);
export const bytes = scaled([1, " B"], [1e3, " kB"], [1e6, " MB"], [1e9, " GB"], [1e12, " TB"]);
export const seconds = scaled([1e-6, " µs"], [1e-3, " ms"], [1, " s"]);
/** @type {Format} */
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

/** @type {Format} */
export function age(total) {
  const time = new Date(total * 1000).toISOString().slice(11, 19);
  return total < 86_400 ? time : `${Math.floor(total / 86_400)} d ${time}`;
}

export class Chart {
  /** @type {{ time: number, values: number[] }[]} */
  #points = [];
  #format;
  #floor;
  #series;
  #values;
  #times;

  /**
   * @param {Element} panel
   * @param {Format} format
   * @param {number} floor The least that the axis reaches, so that idle noise looks like nothing.
   * @param {Series[]} series
   */
  constructor(panel, format, floor, series) {
    const [legend, plot] = [add(panel, "p", "legend"), add(panel, "div", "plot")];
    this.#format = format;
    this.#floor = floor;
    this.#values = add(plot, "div", "values");
    const svg = draw(plot, "svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" });
    this.#times = add(plot, "div", "times");
    draw(svg, "path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" });
    this.#series = series.map(({ label, tone }) => {
      const entry = add(legend, "span");
      entry.dataset.tone = tone;
      entry.append(label);
      const [area, line] = ["area", "line"].map((part) => draw(svg, "path", { class: part, "data-tone": tone }));
      return { latest: add(entry, "b"), area, line };
    });
  }

  /** @param {number[]} values One for each series, as of now. */
  push(values) {
    const now = Date.now();
    this.#points = [...this.#points.filter(({ time }) => now - time <= SPAN_MAX_MS), { time: now, values }];
    const span = Math.max(now - this.#points[0].time, SPAN_MIN_MS);
    const known = this.#points.flatMap((point) => point.values).filter(Number.isFinite);
    const top = roundUp(Math.max(this.#floor, ...known));
    label(this.#values, [top, top / 2, 0].map(this.#format));
    label(this.#times, [now - span, now - span / 2, now].map(clock));

    this.#series.forEach(({ latest, area, line }, index) => {
      /** @type {number[][][]} The unbroken stretches of the line. */
      const runs = [[]];
      for (const { time, values } of this.#points) {
        const [x, y] = [100 - (100 * (now - time)) / span, 100 - (100 * values[index]) / top];
        if (Number.isFinite(y)) runs[runs.length - 1].push([x, y]);
        else runs.push([]);
      }
      const drawn = runs.filter((run) => run.length > 0);
      // `h0` makes a dot of a point that stands alone.
      line.setAttribute("d", drawn.map((run) => `M${run.join(" ")}h0`).join(""));
      area.setAttribute("d", drawn.map((run) => `M${run[0][0]},100 ${run.join(" ")}V100`).join(""));
      latest.textContent = this.#format(values[index]);
    });
  }
}

/**
 * The next number up whose half is round too.
 *
 * @param {number} value
 */
function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 3, 4, 6, 8].find((step) => step * magnitude >= value) ?? 10);
}

/**
 * @param {Element} axis
 * @param {string[]} texts
 */
function label(axis, texts) {
  texts.forEach((text, index) => ((axis.children[index] ?? add(axis, "span")).textContent = text));
}

/**
 * @param {Element} parent
 * @param {string} tag
 */
function add(parent, tag, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

/**
 * @param {Element} parent
 * @param {string} tag
 * @param {Record<string, string>} attributes
 */
function draw(parent, tag, attributes) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  return parent.appendChild(shape);
}
