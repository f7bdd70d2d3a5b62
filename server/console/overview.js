// The view for the wall: how hard the broker works, how long things take, and who is behind.
//
// The broker reports totals since its start, so each rate and quantile here is the difference
// between two samples.

import * as api from "./api.js";
import { Chart, bytes, compact, count, percent, seconds } from "./charts.js";
import { Table, element, find } from "./tables.js";

/** @import { Metric, Shard, Subscription, Topic } from "./api.js" */
/** @import { Format, Series } from "./charts.js" */
/** @import { Column } from "./tables.js" */
/** @typedef {{ time: number, metrics: Metric[], shards: Shard[] }} Sample Its time is in seconds. */

/** A quantile covers this many samples: one second's events are too few for a steady p99. */
const WINDOW_SAMPLES = 5;
const RANKED_MAX = 1000;
const TOP_ROWS = 5;
const BUSY_SHARE = 0.8;

/** How the broker's metrics changed over some samples. All is NaN where they are too few. */
class Period {
  #samples;

  /** @param {Sample[]} samples Oldest first. */
  constructor(samples) {
    this.#samples = samples;
  }

  /** @param {string} name */
  gauge(name) {
    return total(this.#samples.at(-1), name);
  }

  /** @param {string} name */
  rate(name) {
    return this.growth((sample) => total(sample, name));
  }

  /**
   * How much a counter grew in a second, between the last two samples.
   *
   * @param {(sample: Sample) => number} read
   */
  growth(read) {
    const [before, after] = this.#samples.slice(-2);
    return after ? (read(after) - read(before)) / (after.time - before.time) : NaN;
  }

  /**
   * As Prometheus does it: by a straight line through the bucket that the rank falls in.
   *
   * @param {string} name
   * @param {number} share
   */
  quantile(name, share) {
    const before = buckets(this.#samples[0], name);
    const grown = [...buckets(this.#samples.at(-1), name)].map(([bound, seen]) => [bound, seen - (before.get(bound) ?? 0)]);
    const rank = share * (grown.at(-1)?.[1] ?? 0);
    if (rank <= 0) return NaN;
    const index = grown.findIndex(([, seen]) => seen >= rank);
    const [[low, below], [high, within]] = [grown[index - 1] ?? [0, 0], grown[index]];
    return high === Infinity ? low : low + ((high - low) * (rank - below)) / (within - below);
  }
}

/**
 * @param {Sample | undefined} sample
 * @param {string} name
 */
function total(sample, name) {
  const series = sample?.metrics.filter((metric) => metric.name === name) ?? [];
  return series.length > 0 ? series.reduce((sum, { value }) => sum + value, 0) : NaN;
}

/**
 * @param {Sample | undefined} sample
 * @param {string} name
 * @returns {Map<number, number>} For each bound, rising, how many observations were at most that.
 */
function buckets(sample, name) {
  const series = sample?.metrics.filter((metric) => metric.name === `${name}_bucket`) ?? [];
  const bound = (/** @type {string} */ labels) => Number(/\ble="(.*?)"/.exec(labels)?.[1].replace("Inf", "Infinity"));
  return new Map(series.map(({ labels, value }) => [bound(labels), value]));
}

/** @typedef {(period: Period) => number} Reading */
/** @type {(...names: string[]) => Reading} */
const rate = (...names) => (period) => names.reduce((sum, name) => sum + period.rate(name), 0);
/** @type {(name: string) => Reading} */
const gauge = (name) => (period) => period.gauge(name);

const published = rate("eventmesh_publish_count");
const delivered = rate("millrace_feed_events_total", "millrace_deliveries_total");

const figures = [
  { label: "Published/s", read: published },
  { label: "Delivered/s", read: delivered },
  { label: "Refused/s", read: rate("millrace_requests_refused_total"), isFault: true },
  { label: "Connections", read: gauge("millrace_connections") },
  { label: "Feeds", read: gauge("millrace_feeds") },
  { label: "Subscriptions", read: gauge("millrace_subscriptions") },
  { label: "Topics", read: gauge("millrace_topics") },
  { label: "Dead-lettered", read: gauge("eventmesh_dlq_count"), isFault: true },
  { label: "Log size", read: gauge("millrace_log_bytes"), format: bytes },
].map((figure) => ({ ...figure, value: element("dd") }));
find("#figures").append(...figures.map(({ label, value }) => element("div", {}, element("dt", {}, label), value)));

/**
 * @param {string} selector
 * @param {Format} format
 * @param {number} floor
 * @param {(Series & { read: Reading })[]} series
 * @returns {(period: Period) => void}
 */
function plotter(selector, format, floor, series) {
  const chart = new Chart(find(selector), format, floor, series);
  return (period) => chart.push(series.map(({ read }) => read(period)));
}

/** @type {(selector: string, name: string) => ReturnType<typeof plotter>} */
const latencyPlotter = (selector, name) =>
  plotter(selector, seconds, 1e-4, [
    { label: "p50", tone: "calm", read: (period) => period.quantile(name, 0.5) },
    { label: "p99", tone: "warning", read: (period) => period.quantile(name, 0.99) },
  ]);

const plotters = [
  plotter("#chart-events", compact, 10, [
    { label: "published", tone: "calm", read: published },
    { label: "delivered", tone: "good", read: delivered },
  ]),
  plotter("#chart-bytes", bytes, 1e5, [
    { label: "in", tone: "calm", read: rate("millrace_received_bytes_total") },
    { label: "out", tone: "good", read: rate("millrace_sent_bytes_total") },
  ]),
  latencyPlotter("#chart-publish", "millrace_publish_duration_seconds"),
  latencyPlotter("#chart-sync", "millrace_sync_duration_seconds"),
  latencyPlotter("#chart-delay", "millrace_delivery_delay_seconds"),
];

/** @type {Table<Shard & { busy: number, inRate: number, outRate: number }>} */
const shardTable = new Table(find("#shards"), (row) => row.shard, [
  { title: "Shard", text: (row) => String(row.shard) },
  { title: "Core", text: (row) => String(row.core ?? "any") },
  { title: "Conns", kind: "number", text: (row) => count(row.connections) },
  { title: "In/s", kind: "number", text: (row) => count(row.inRate) },
  { title: "Out/s", kind: "number", text: (row) => count(row.outRate) },
  {
    title: "Busy",
    kind: "bar",
    text: (row) => percent(row.busy),
    share: (row) => row.busy,
    isAlarming: (row) => row.busy >= BUSY_SHARE,
  },
]);

/** @type {Sample[]} */
let samples = [];

/** Takes a sample and shows it. If that fails, the figures become dashes and the lines break. */
export async function sample() {
  try {
    const [metrics, shards] = await Promise.all([api.metrics(), api.shards()]);
    const latest = { time: performance.now() / 1000, metrics, shards };
    // A count of bytes only falls when the broker has restarted, and all its totals with it.
    const sent = (/** @type {Sample | undefined} */ each) => total(each, "millrace_sent_bytes_total");
    samples = sent(latest) < sent(samples.at(-1)) ? [latest] : [...samples.slice(-WINDOW_SAMPLES), latest];
  } catch (error) {
    samples = [];
    throw error;
  } finally {
    paint(new Period(samples));
  }
}

/** @param {Period} period */
function paint(period) {
  for (const { read, value, isFault = false, format = count } of figures) {
    const reading = read(period);
    value.textContent = (reading >= 1e6 && format === count ? compact : format)(reading);
    value.classList.toggle("alarming", isFault && reading > 0);
  }
  for (const plot of plotters) plot(period);
  const rows = (samples.at(-1)?.shards ?? []).map((shard, index) => {
    /** @param {"busySeconds" | "published" | "delivered"} counter */
    const growth = (counter) => period.growth(({ shards }) => shards[index]?.[counter]);
    return { ...shard, busy: Math.min(growth("busySeconds"), 1), inRate: growth("published"), outRate: growth("delivered") };
  });
  shardTable.show(rows, "Not available.");
}

/**
 * The few rows of a listing that score highest. The API does not sort, so this ranks one large
 * page, and says so when there are more.
 *
 * @template Row
 */
class Ranking {
  #selector;
  #source;
  #table;
  #turn = 0;

  /**
   * @param {string} selector
   * @param {{ path: string, key: (row: Row) => unknown, scores: (rows: Row[]) => number[], title: string }} source
   * @param {Column<Row>[]} columns
   */
  constructor(selector, source, columns) {
    this.#selector = selector;
    this.#source = source;
    /** @type {Column<Row & { score: number, share: number }>} */
    const bar = { title: source.title, kind: "bar", text: (row) => count(row.score), share: (row) => row.share };
    this.#table = new Table(find(selector), source.key, [...columns, bar]);
  }

  async refresh() {
    const turn = ++this.#turn;
    const { path, scores } = this.#source;
    const page = await api.list(path, { max: RANKED_MAX }).catch(() => undefined);
    if (turn !== this.#turn) return;
    const rows = page?.rows ?? [];
    const top = scores(rows)
      .map((score, index) => ({ ...rows[index], score }))
      .sort((a, b) => (b.score || 0) - (a.score || 0))
      .slice(0, TOP_ROWS);
    this.#table.show(top.map((row) => ({ ...row, share: row.score / top[0].score })), page ? `No ${path} yet.` : "Not available.");
    find(`${this.#selector} small`).textContent = page?.next ? `of the first ${count(rows.length)}` : "";
  }
}

/** @type {{ time: number, heads: Map<string, number> }} */
let lastTopics = { time: 0, heads: new Map() };

/** @param {Topic[]} topics */
function topicRates(topics) {
  const before = lastTopics;
  lastTopics = { time: performance.now() / 1000, heads: new Map(topics.map(({ topic, head }) => [topic, head])) };
  return topics.map(({ topic, head }) => (head - (before.heads.get(topic) ?? NaN)) / (lastTopics.time - before.time));
}

/** @type {Ranking<Topic>} */
const busiest = new Ranking("#busiest", { path: "topics", key: (row) => row.topic, scores: topicRates, title: "Events/s" }, [
  { title: "Topic", kind: "name", text: (row) => row.topic },
  { title: "Head", kind: "number", text: (row) => count(row.head) },
  { title: "Size", kind: "number", text: (row) => bytes(row.bytes) },
]);

/** @type {Ranking<Subscription>} */
const behind = new Ranking(
  "#behind",
  { path: "subscriptions", key: api.subscriptionKey, scores: (rows) => rows.map((row) => row.lag), title: "Lag" },
  [
    { title: "Client", kind: "name", text: (row) => row.clientId ?? `group ${row.group}` },
    { title: "Topic", kind: "name", text: (row) => row.topic },
    { title: "State", text: (row) => (row.live ? "live" : "away"), isAlarming: (row) => !row.live },
  ],
);

export const overview = {
  refresh: () => Promise.all([busiest.refresh(), behind.refresh()]),
  reset: () => lastTopics.heads.clear(),
};
