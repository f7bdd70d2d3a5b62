// A client for Millrace's multiplexed WebSocket. millrace.d.ts documents what it exports.
//
// A `Link` keeps one socket open, a `Feed` knows how far it has got, a `Demand` which subjects are
// wanted, and the `Client` routes messages between them. Each updates itself before it calls the
// application, which may throw or call back in. The functions at the end read and write JSON without
// changing any value.

/** @import * as Api from "./millrace.js" */
/** @typedef {Record<string, any>} Message */
/**
 * @typedef {object} Request
 * @property {string} text
 * @property {boolean} isRepeatable Whether sending it twice does no harm.
 * @property {(answer: Message) => void} resolve
 * @property {(error: MillraceError) => void} reject
 */

const REQUESTS_MAX = 10_000;
const SILENT_BEATS_MAX = 3;
/** Errors that another server, a later try or a fresh token may resolve. */
const RETRYABLE_CODES = ["draining", "overloaded", "unauthorized"];
const CLOSE_UNAUTHORIZED = 4401;
const CLOSE_TOO_LARGE = 1009;
/** Every broker takes a message of this many bytes. */
const MESSAGE_BYTES = 2 << 20;
/** A token that lasts under a minute is expiring from the start, so renewals need a pause between them. */
const RENEWAL_PAUSE_MS = 5000;
const RESUBSCRIBE_MS = 1000;

const CLIENT_OPTIONS = [
  ...["token", "WebSocket", "heartbeat", "backoffMin", "backoffMax", "decimals"],
  ...["onConnect", "onDisconnect", "onDelivery", "onError"],
];
/** The feed options that are sent to the broker, which refuses any other field. */
const FEED_FIELDS = [
  ...["topic", "subject", "subjects", "filter", "snapshot", "partial", "history", "after"],
  ...["conflate", "interval", "fields", "delta", "batches"],
];
const FEED_OPTIONS = [...FEED_FIELDS, "onEvent", "onLive", "onResync", "onStale", "onError"];
const SUBSCRIPTION_FIELDS = [
  ...["clientId", "topic", "mode", "group", "exclusive", "ordered", "filter", "start"],
  ...["ackTimeoutMs", "maxAttempts", "maxInFlight", "respectTtl", "maxBacklogBytes", "overflow"],
];

const JSON_NUMBER = /^-?(0|[1-9]\d*)(?:\.(\d+))?(?:[eE]([+-]?\d+))?$/;
/** A double holds any number that has up to 15 digits, and an exponent of up to two. */
const LONG_NUMBER = /[:,[]\s*-?(?:[\d.]{16}|[\d.]+[eE][+-]?\d{3})/;
/** A deeper value takes the slow path, which detects cycles. */
const PLAIN_DEPTH_MAX = 32;

/** @implements {Api.MillraceError} */
export class MillraceError extends Error {
  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.name = "MillraceError";
    this.code = code;
  }
}

/** @implements {Api.Decimal} */
export class Decimal {
  /** @param {string} text */
  constructor(text) {
    if (typeof text !== "string" || !JSON_NUMBER.test(text)) {
      throw new TypeError('a Decimal is made from the text of a JSON number, such as "1500.25"');
    }
    this.text = text;
    Object.freeze(this);
  }

  toString() {
    return this.text;
  }

  toJSON() {
    return this.text;
  }

  valueOf() {
    return Number(this.text);
  }
}

/** @implements {Api.Client} */
export class Client {
  #link;
  #options;
  #nextId = 1;
  #isClosed = false;
  /** @type {Map<number, Feed | Demand>} */
  #feeds = new Map();
  /** @type {Map<number, Request>} All are sent while the link is up, and none while it is down. */
  #requests = new Map();
  /** @type {Map<string, Message>} */
  #subscriptions = new Map();
  /** @type {Map<string, { topic: string, text: string }>} By topic, source and subject. */
  #wills = new Map();
  /** The token that the link goes back to if the broker refuses one given to `auth`. */
  #trustedToken;
  #nextRenewal = 0;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #renewalTimer;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #resubscribeTimer;

  /**
   * @param {Api.Server | Api.Server[]} servers
   * @param {Api.ClientOptions} [options]
   */
  constructor(servers, options = {}) {
    checkOptions("Client", options, CLIENT_OPTIONS);
    this.#options = options;
    this.#trustedToken = options.token;
    this.#link = new Link([servers].flat().map(socketUrl), options, {
      onUp: (url) => this.#restore(url),
      onDown: (wasUp) => this.#suspend(wasUp),
      onMessage: (message) => this.#route(message),
      onError: (error) => this.#report(error),
      onTooLarge: () => this.#dropLargeMessages(),
    });
  }

  get connected() {
    return this.#link.isUp;
  }

  /** @type {Api.Client["feed"]} */
  feed(options) {
    if (this.#isClosed) throw closed();
    checkOptions("feed", options, FEED_OPTIONS);
    if (typeof options.onEvent !== "function") throw new TypeError("a feed needs the option onEvent");
    const id = this.#nextId++;
    const feed = new Feed(options, {
      cancel: () => this.#cancel(id),
      update: (change, onDone) => this.#request({ ...change, op: "update", feed: id }, true, onDone),
    });
    this.#open(id, feed);
    return feed;
  }

  /** @type {Api.Client["demand"]} */
  demand(options) {
    if (this.#isClosed) throw closed();
    checkOptions("demand", options, ["topic", "onWanted", "onUnwanted", "onError"]);
    if (this.#demandFor(options.topic)) throw new TypeError(`the client has a demand for ${options.topic} already`);
    const id = this.#nextId++;
    const demand = new Demand(options, () => this.#cancel(id));
    this.#open(id, demand);
    return demand;
  }

  /** @type {Api.Client["publish"]} */
  async publish(topic, event) {
    const content = Array.isArray(event) ? { events: event.map(encodeEvent) } : { event: encodeEvent(event) };
    const { offset, cursor, duplicate } = await this.#request({ op: "publish", topic, ...content });
    return { offset, cursor, duplicate: duplicate === true };
  }

  /** @type {Api.Client["will"]} */
  async will(topic, event, options) {
    checkOptions("will", options, ["stale", "heartbeat"]);
    const fields = { ...options, op: "will", topic, event: encodeEvent(event) };
    const [key, text] = [JSON.stringify([topic, event.source, event.subject]), stringify(fields)];
    await this.#request(fields, true, () => this.#wills.set(key, { topic, text }));
  }

  /** @type {Api.Client["withdraw"]} */
  async withdraw(topic) {
    // Until the answer, a new connection leaves the wills again: after a crash, the broker may still have them.
    const forget = () => this.#wills.forEach((will, key) => will.topic === topic && this.#wills.delete(key));
    return (await this.#request({ op: "withdraw", topic }, true, forget)).count;
  }

  /** @type {Api.Client["subscribe"]} */
  async subscribe(subscription) {
    if (!this.#options.onDelivery) throw new TypeError("subscribing needs the option onDelivery");
    checkOptions("subscribe", subscription, SUBSCRIPTION_FIELDS);
    const fields = pick(subscription, SUBSCRIPTION_FIELDS);
    await this.#request({ ...fields, op: "subscribe" }, true);
    // If it were sent again after a reconnect, `start` could move a group that has emptied.
    this.#subscriptions.set(subscriptionKey(fields), { ...fields, start: undefined });
  }

  /** @type {Api.Client["unsubscribe"]} */
  async unsubscribe(subscription) {
    checkOptions("unsubscribe", subscription, SUBSCRIPTION_FIELDS);
    const { clientId, topic } = subscription;
    // Without a topic, the broker would remove all of the client's subscriptions.
    if (typeof topic !== "string") throw new TypeError("unsubscribe needs the option topic");
    await this.#request({ op: "unsubscribe", clientId, topic }, true);
    this.#subscriptions.delete(subscriptionKey({ clientId, topic }));
  }

  /** @type {Api.Client["ack"]} */
  async ack(deliveryIds) {
    return (await this.#request({ op: "ack", deliveryIds: [deliveryIds].flat() }, true)).count;
  }

  /** @type {Api.Client["nack"]} */
  async nack(deliveryId, options) {
    checkOptions("nack", options, ["delayMs", "requeue", "attempt"]);
    await this.#request({ ...options, op: "nack", deliveryId });
  }

  /** @type {Api.Client["extend"]} */
  async extend(deliveryId, options) {
    checkOptions("extend", options, ["timeoutMs", "attempt"]);
    await this.#request({ ...options, op: "extend", deliveryId });
  }

  /** @type {Api.Client["auth"]} */
  async auth(token) {
    // Set the token first, since the old one may be what keeps the link down.
    this.#link.token = token;
    try {
      await this.#request({ op: "auth", token: typeof token === "string" ? token : await fetchToken(token) }, true);
      this.#trustedToken = token;
    } catch (error) {
      if (this.#link.token === token) this.#link.token = this.#trustedToken;
      throw error;
    }
  }

  close() {
    this.#isClosed = true;
    clearTimeout(this.#renewalTimer);
    clearTimeout(this.#resubscribeTimer);
    this.#link.close();
    for (const feed of this.#feeds.values()) feed.close();
    for (const request of this.#requests.values()) request.reject(closed());
    this.#requests.clear();
  }

  /**
   * @param {Message} fields
   * @param {() => void} [onDone] Called before the next message is handled, unlike the promise's callbacks.
   * @returns {Promise<Message>}
   */
  #request(fields, isRepeatable = false, onDone = undefined) {
    return new Promise((resolve, reject) => {
      if (this.#isClosed) throw closed();
      if (this.#requests.size >= REQUESTS_MAX) {
        throw new MillraceError("queue_full", `${REQUESTS_MAX} requests are waiting already`);
      }
      const id = this.#nextId++;
      const text = stringify({ ...fields, id });
      /** @param {Message} answer */
      const finish = (answer) => (onDone?.(), resolve(answer));
      this.#requests.set(id, { text, isRepeatable, resolve: finish, reject });
      this.#link.send(text);
    });
  }

  /** @param {Message} message */
  #send(message) {
    this.#link.send(stringify(message));
  }

  /**
   * @param {number} id
   * @param {Feed | Demand} feed
   */
  #open(id, feed) {
    this.#feeds.set(id, feed);
    if (this.connected) this.#send({ ...feed.reopen(this.#link.beat), id });
  }

  /** @param {number} id */
  #cancel(id) {
    // The answer is ignored, but an error without an id would reach `onError`.
    if (this.#feeds.delete(id)) this.#send({ op: "cancel", id: this.#nextId++, feed: id });
  }

  /**
   * @param {Feed | Demand | undefined} feed
   * @param {MillraceError} error
   */
  #end(feed, error) {
    feed?.close();
    if (feed?.options.onError) feed.options.onError(error);
    else this.#report(error);
  }

  /** @param {string} topic */
  #demandFor(topic) {
    for (const each of this.#feeds.values()) if (each instanceof Demand && each.options.topic === topic) return each;
    return undefined;
  }

  /** Gives up what would end each new connection as it has ended the last. */
  #dropLargeMessages() {
    const error = new MillraceError("too_large", "the message is larger than the broker takes");
    const isLarge = (/** @type {string} */ text) => new Blob([text]).size > MESSAGE_BYTES;
    for (const [id, request] of this.#requests) if (isLarge(request.text) && this.#requests.delete(id)) request.reject(error);
    for (const feed of this.#feeds.values()) if (feed instanceof Feed && isLarge(feed.describe())) this.#end(feed, error);
  }

  #renewSoon() {
    clearTimeout(this.#renewalTimer);
    this.#renewalTimer = setTimeout(() => this.#renew(), Math.max(this.#nextRenewal - Date.now(), 0));
  }

  async #renew() {
    const source = this.#link.token;
    if (typeof source !== "function") return;
    this.#nextRenewal = Date.now() + RENEWAL_PAUSE_MS;
    try {
      const token = await fetchToken(source);
      if (!this.connected || this.#link.token !== source) return;
      // A cache may keep returning the old token, and the broker warns only once about it.
      if (token === this.#link.sentToken) return this.#renewSoon();
      await this.#request({ op: "auth", token });
      this.#link.sentToken = token;
    } catch (error) {
      // The next connection asks for a token of its own.
      if (!this.connected) return;
      this.#renewSoon();
      this.#report(/** @type {MillraceError} */ (error));
    }
  }

  /** @param {MillraceError} error */
  #report(error) {
    (this.#options.onError ?? console.error)(error);
  }

  #resubscribe() {
    clearTimeout(this.#resubscribeTimer);
    for (const each of this.#subscriptions.values()) this.#send({ ...each, op: "subscribe" });
  }

  /** @param {string} url */
  #restore(url) {
    this.#resubscribe();
    for (const [id, feed] of this.#feeds) this.#open(id, feed);
    for (const { text } of [...this.#wills.values(), ...this.#requests.values()]) this.#link.send(text);
    this.#options.onConnect?.(url);
  }

  /** @param {boolean} wasUp */
  #suspend(wasUp) {
    clearTimeout(this.#renewalTimer);
    for (const [id, request] of this.#requests) {
      if (!wasUp || request.isRepeatable) continue;
      this.#requests.delete(id);
      request.reject(new MillraceError("connection_lost", "the request may have been carried out"));
    }
    for (const feed of [...this.#feeds.values()]) feed.suspend();
    if (wasUp) this.#options.onDisconnect?.();
  }

  /**
   * The methods are not enumerable, so that a delivery can still be cloned or posted to a worker.
   * @param {Message} message
   */
  #delivery(message) {
    const { deliveryId, attempt } = message;
    /** @type {Api.Delivery["nack"]} */
    const nack = async (options) => {
      checkOptions("nack", options, ["delayMs", "requeue"]);
      await this.nack(deliveryId, { ...options, attempt });
    };
    /** @type {Api.Delivery["extend"]} */
    const extend = (timeoutMs) => this.extend(deliveryId, { timeoutMs, attempt });
    const methods = { ack: { value: () => this.ack(deliveryId) }, nack: { value: nack }, extend: { value: extend } };
    return /** @type {Api.Delivery} */ (Object.defineProperties(message, methods));
  }

  /** @param {Message} message */
  #route(message) {
    const id = message.feed ?? message.id;
    const [feed, request] = [this.#feeds.get(id), this.#requests.get(id)];
    const error = message.op === "error" && new MillraceError(message.code, message.error);
    if (request) {
      this.#requests.delete(id);
      if (error) request.reject(error);
      else request.resolve(message);
    } else if (message.op === "delivery") {
      this.#options.onDelivery?.(this.#delivery(message));
    } else if (message.op === "expiring") {
      this.#renewSoon();
    } else if (message.op === "wanted" || message.op === "unwanted") {
      this.#demandFor(message.topic)?.receive(message);
    } else if (!error) {
      feed?.receive(message);
    } else if (RETRYABLE_CODES.includes(error.code)) {
      this.#link.retry();
    } else if (error.code === "cluster_unavailable" && id === undefined) {
      // The feeds on this socket are not affected, so it stays open.
      clearTimeout(this.#resubscribeTimer);
      this.#resubscribeTimer = setTimeout(() => this.#resubscribe(), RESUBSCRIBE_MS);
    } else if (feed || id === undefined) {
      this.#end(feed, error);
    }
  }
}

/** @implements {Api.Feed} */
class Feed {
  /** @type {Api.FeedState} */
  state = "syncing";
  #owner;
  #fields;
  /** @type {Set<string> | undefined} The watch list that is in force. */
  #subjects;
  /** @type {Map<string, object> | undefined} With `delta`, each subject's state. */
  #states;
  /** @type {Api.FeedEvent<any>[]} With `batches`, the events of the batch that has yet to end. */
  #batch = [];
  /** Whether the snapshots of added subjects are under way, which no cursor can resume. */
  #isAdding = false;
  #isPattern;
  /** Whether the broker has asked for a resync, after which the application needs a snapshot. */
  #wasReset = false;
  /** Whether the application holds events from before the first cursor, and whether a disconnect has cut those short. */
  #isPartial = false;
  #isInterrupted = false;
  /** @type {Set<string>} Under a pattern, the events since `cursor`. */
  #recent = new Set();
  /** @type {Set<string>} Those that earlier connections delivered, and this one may repeat. */
  #repeats = new Set();

  /**
   * @param {Api.FeedOptions<any>} options
   * @param {object} owner
   * @param {() => void} owner.cancel
   * @param {(change: Message, onDone: () => void) => Promise<unknown>} owner.update
   */
  constructor(options, owner) {
    this.options = options;
    this.#fields = pick(options, FEED_FIELDS);
    this.#subjects = options.subjects === undefined ? undefined : new Set(listOf("subjects", options.subjects));
    this.#states = options.delta ? new Map() : undefined;
    // A value that cannot be sent throws here, at the caller, rather than on a later connect.
    this.describe();
    this.cursor = options.after;
    this.#owner = owner;
    this.#isPattern = /[*>]/.test(options.topic);
  }

  close() {
    this.state = "closed";
    this.#owner.cancel();
  }

  /** @type {Api.Feed["update"]} */
  async update(change) {
    checkOptions("update", change, ["add", "remove", "interval"]);
    const [add, remove] = [change.add && listOf("add", change.add), change.remove && listOf("remove", change.remove)];
    const { interval } = change;
    await this.#owner.update({ add, remove, interval }, () => {
      const { conflate, interval: before, snapshot, history } = this.#fields;
      // A feed that has had an interval stays conflated.
      if (interval !== undefined) Object.assign(this.#fields, { interval, conflate: conflate || before > 0 });
      const subjects = this.#subjects ?? new Set();
      for (const entry of remove ?? []) subjects.delete(entry);
      const count = subjects.size;
      for (const entry of add ?? []) subjects.add(entry);
      this.#isAdding ||= subjects.size > count && (snapshot || history > 0 || this.#wasReset);
      // A pattern may still cover a subject that has been removed.
      if (!this.#states || !remove || [...subjects].some((entry) => /[*>]/.test(entry))) return;
      for (const entry of remove) this.#states.delete(stateKey(this.options.topic, entry));
    });
  }

  /** The options as JSON. */
  describe() {
    return stringify(this.#currentFields());
  }

  #currentFields() {
    return { ...this.#fields, subjects: this.#subjects && [...this.#subjects] };
  }

  /**
   * @param {number} heartbeat
   * @returns {Message} The command with which a new connection goes on from here.
   */
  reopen(heartbeat) {
    this.state = "syncing";
    this.#batch = [];
    if (this.#isAdding) this.cursor = undefined;
    this.#isInterrupted = this.#isPartial || this.#isAdding;
    for (const key of this.#recent) this.#repeats.add(key);
    const start = this.#wasReset ? { snapshot: true, history: undefined } : {};
    return { ...this.#currentFields(), ...start, op: "feed", after: this.cursor, heartbeat };
  }

  suspend() {
    if (this.state === "stale" || this.state === "closed") return;
    this.state = "stale";
    this.options.onStale?.();
  }

  /** @param {Message} message */
  receive(message) {
    // The snapshot starts again, and would not mention what has been deleted from it since.
    if (this.#isInterrupted) this.#reset("interrupted");
    if (this.state === "closed") return;
    switch (message.op) {
      case "event":
        if (!this.#fields.batches) return this.#deliver(/** @type {Api.FeedEvent<any>} */ (message));
        this.#batch.push(/** @type {Api.FeedEvent<any>} */ (message));
        return message.event.emmore ? undefined : this.#endBatch();
      case "resync":
        this.#wasReset = true;
        return this.#reset(message.reason);
      case "heartbeat":
        if (!this.#isPattern && this.#batch.length === 0) this.cursor = message.cursor ?? this.cursor;
        return;
      case "position":
        return this.#batch.length === 0 ? this.#checkpoint(message.cursor) : undefined;
      case "stale":
        return this.suspend();
      case "live":
        try {
          return this.#endBatch();
        } finally {
          this.#becomeLive(message.cursor);
        }
    }
  }

  /** Delivers a whole batch in one task, so that a page never shows a part of it. */
  #endBatch() {
    const errors = [];
    for (const message of this.#batch.splice(0)) {
      try {
        if (this.state !== "closed") this.#deliver(message);
      } catch (error) {
        errors.push(error);
      }
    }
    if (errors.length > 0) throw errors[0];
  }

  /** @param {string} cursor */
  #becomeLive(cursor) {
    if (this.state === "closed") return;
    this.#checkpoint(cursor);
    this.#repeats.clear();
    this.#isAdding = false;
    this.state = "live";
    this.options.onLive?.();
  }

  /** @param {Api.FeedEvent<any>} message */
  #deliver(message) {
    // The broker's next delta builds on this event, also if the application has had it before.
    if (this.#states) applyDelta(this.#states, message);
    if (!this.#isPattern) {
      this.cursor = message.cursor;
    } else if (this.cursor === undefined) {
      this.#isPartial = true;
    } else {
      // A backend offset, unlike a cursor, is the same on every instance of a cluster.
      const position = message.partition === undefined ? message.cursor : `${message.partition}:${message.offset}`;
      const key = `${position} ${message.topic}`;
      this.#recent.add(key);
      if (this.#repeats.delete(key)) return;
    }
    this.options.onEvent(message.event, message);
  }

  /** @param {string | undefined} cursor */
  #checkpoint(cursor) {
    this.cursor = cursor;
    this.#isPartial = this.#isInterrupted = false;
    this.#recent.clear();
  }

  /** @param {string} reason */
  #reset(reason) {
    this.#checkpoint(undefined);
    this.#repeats.clear();
    this.#states?.clear();
    this.#batch = [];
    this.#isAdding = false;
    this.state = "syncing";
    this.options.onResync?.(reason);
  }
}

/** @implements {Api.Demand} */
class Demand {
  /** @type {Set<string>} */
  wanted = new Set();
  #cancel;

  /**
   * @param {Api.DemandOptions} options
   * @param {() => void} cancel
   */
  constructor(options, cancel) {
    this.options = options;
    this.#cancel = cancel;
  }

  close() {
    this.wanted.clear();
    this.#cancel();
  }

  reopen() {
    return { op: "demand", topic: this.options.topic };
  }

  /** Takes back all that it has reported, since the broker will report it anew. */
  suspend() {
    for (const subject of this.wanted) this.receive({ op: "unwanted", subject });
  }

  /** @param {Message} message */
  receive({ op, subject }) {
    if (op === "resync") this.suspend();
    if (op === "unwanted" && this.wanted.delete(subject)) this.options.onUnwanted?.(subject);
    if (op !== "wanted" || this.wanted.has(subject)) return;
    this.wanted.add(subject);
    this.options.onWanted?.(subject);
  }
}

/** Keeps one socket open at a time, trying each server in turn. */
class Link {
  isUp = false;
  #urls;
  #WebSocket;
  #backoff;
  #owner;
  #hasDecimals;
  #nextUrl = 0;
  #failures = 0;
  #silentBeats = 0;
  /** @type {Api.Socket | undefined} */
  #socket;
  /** @type {string | undefined} The token that the broker has. */
  sentToken;
  /** @type {Promise<string> | undefined} The token that this try is waiting for. */
  #awaited;
  /** @type {ReturnType<typeof setTimeout> | undefined} The next beat, or else the next try. */
  #timer;

  /**
   * @param {string[]} urls
   * @param {Api.ClientOptions} options
   * @param {object} owner
   * @param {(url: string) => void} owner.onUp
   * @param {(wasUp: boolean) => void} owner.onDown
   * @param {(message: Message) => void} owner.onMessage
   * @param {(error: MillraceError) => void} owner.onError
   * @param {() => void} owner.onTooLarge
   */
  constructor(urls, options, owner) {
    const { WebSocket = globalThis.WebSocket, heartbeat = 5000 } = options;
    const { backoffMin = 250, backoffMax = 10_000 } = options;
    if (urls.length === 0) throw new TypeError("at least one server is needed");
    if (!WebSocket) throw new TypeError("this runtime has no WebSocket: pass one as an option");
    if (!(Number.isInteger(heartbeat) && heartbeat >= 100)) {
      throw new RangeError("heartbeat must be a whole number of milliseconds, at least 100");
    }
    this.beat = heartbeat;
    this.token = options.token;
    this.#urls = urls;
    this.#WebSocket = WebSocket;
    this.#backoff = { min: backoffMin, max: backoffMax };
    this.#owner = owner;
    this.#hasDecimals = options.decimals === true;
    this.#connect();
  }

  /** @param {string} text Dropped while the link is down. */
  send(text) {
    if (this.isUp) this.#socket?.send(text);
  }

  /** Gives up on this socket. The wait is random so that many clients do not reconnect at once. */
  retry() {
    const wasUp = this.isUp;
    this.close();
    const ceiling = Math.min(this.#backoff.max, this.#backoff.min * 2 ** this.#failures++);
    this.#timer = setTimeout(() => this.#connect(), Math.random() * ceiling);
    this.#owner.onDown(wasUp);
  }

  close() {
    const socket = this.#socket;
    this.#socket = this.#awaited = undefined;
    this.isUp = false;
    clearTimeout(this.#timer);
    socket?.close();
  }

  /** @param {MillraceError} error */
  #fail(error) {
    this.retry();
    this.#owner.onError(error);
  }

  #connect() {
    if (typeof this.token === "function") {
      const awaited = (this.#awaited = fetchToken(this.token));
      awaited.then(
        (token) => this.#awaited === awaited && this.#dial(token),
        (error) => this.#awaited === awaited && this.#fail(error),
      );
    } else {
      this.#dial(this.token);
    }
    // The heartbeat check also times out a token that never comes.
    this.#silentBeats = 0;
    this.#checkHeartbeat();
  }

  /** @param {string | undefined} token In the URL, because a browser's WebSocket takes no headers. */
  #dial(token) {
    const url = this.#urls[this.#nextUrl++ % this.#urls.length];
    const target = new URL(url);
    this.sentToken = token?.trim();
    if (this.sentToken !== undefined) target.searchParams.set("access_token", this.sentToken);
    /** @type {Api.Socket} */
    const socket = new this.#WebSocket(target.href);
    /** @type {Api.Socket["addEventListener"]} A socket that was given up on may still speak. */
    const on = (type, listener) => {
      socket.addEventListener(type, (event) => this.#socket === socket && listener(event));
    };
    on("open", () => {
      this.isUp = true;
      this.#silentBeats = 0;
      this.#owner.onUp(url);
    });
    on("message", ({ data }) => {
      const message = parse(data, this.#hasDecimals);
      if (typeof message.event?.data_base64 === "string") decodeBytes(message.event);
      this.#silentBeats = 0;
      if (message.op !== "error") this.#failures = 0;
      this.#owner.onMessage(message);
    });
    on("error", () => this.retry());
    on("close", ({ code, reason }) => {
      if (code === CLOSE_TOO_LARGE) this.#owner.onTooLarge();
      if (code !== CLOSE_UNAUTHORIZED) return this.retry();
      this.#fail(new MillraceError("unauthorized", reason || "the token has expired or was withdrawn"));
    });
    this.#socket = socket;
  }

  /** Counts intervals rather than time, so that a page that was busy or asleep does not drop a healthy link. */
  #checkHeartbeat() {
    this.#timer = setTimeout(() => {
      if (++this.#silentBeats > SILENT_BEATS_MAX) return this.retry();
      // Only feeds have heartbeats, and browsers hide pings. An empty ack asks for a sign of life.
      if (this.#silentBeats === 2) this.send('{"op":"ack","id":0,"deliveryIds":[]}');
      this.#checkHeartbeat();
    }, this.beat);
  }
}

/** @param {Api.Server} server */
function socketUrl(server) {
  const url = new URL(server, globalThis.location?.href);
  url.protocol = url.protocol.replace("http", "ws");
  url.pathname = url.pathname.replace(/(\/ws)?\/?$/, "/ws");
  if (!/^wss?:$/.test(url.protocol)) throw new TypeError(`${server} is no http or ws URL`);
  return url.href;
}

/** @param {Api.TokenSource} source */
async function fetchToken(source) {
  try {
    const token = await source();
    if (typeof token !== "string") throw new TypeError(`it gave ${typeof token}, not a string`);
    return token.trim();
  } catch (cause) {
    throw Object.assign(new MillraceError("token_failed", `the token function failed: ${cause}`), { cause });
  }
}

/**
 * @param {string} call
 * @param {object | undefined} options
 * @param {string[]} known
 */
function checkOptions(call, options, known) {
  if (typeof (options ?? {}) !== "object") throw new TypeError(`the options of ${call} must be an object`);
  const unknown = Object.keys(options ?? {}).find((name) => !known.includes(name));
  if (unknown !== undefined) throw new TypeError(`${call} has no option ${unknown}; it has ${known.join(", ")}`);
}

/**
 * @param {Message} options
 * @param {string[]} names
 */
function pick(options, names) {
  return Object.fromEntries(names.map((name) => [name, options[name]]));
}

/**
 * @param {string} name
 * @param {Iterable<string>} entries
 */
function listOf(name, entries) {
  if (typeof entries === "string") throw new TypeError(`${name} must be an array of strings`);
  return [...entries];
}

/**
 * @param {string} topic
 * @param {string} subject
 */
function stateKey(topic, subject = "") {
  return `${topic} ${subject}`;
}

/**
 * Applies an event to its subject's state. If it is a patch, it becomes that state, with `emreplace`.
 * @param {Map<string, object>} states
 * @param {Api.FeedEvent<any>} message
 */
function applyDelta(states, message) {
  const { event } = message;
  const key = stateKey(message.topic, event.subject);
  const is = (/** @type {string} */ name, /** @type {string} */ value) => String(event[name]).toLowerCase() === value;
  if (is("emlate", "true") || (is("emretain", "false") && !is("emdelete", "true"))) return;
  if (is("emdelete", "true") || !isObject(event.data)) return void states.delete(key);
  if (!is("emreplace", "true")) {
    message.patch = event.data;
    Object.assign(event, { data: mergePatch(states.get(key), event.data), emreplace: true });
  }
  states.set(key, freeze(event.data));
}

/**
 * RFC 7386. The target stays as it is, and the result shares what has not changed.
 * @param {any} target
 * @param {any} patch
 */
function mergePatch(target, patch) {
  if (!isObject(patch)) return patch;
  let result = isObject(target) ? { ...target } : {};
  for (const [name, value] of Object.entries(patch)) {
    if (value === null) delete result[name];
    else if (Object.hasOwn(result, name)) result[name] = mergePatch(result[name], value);
    // An assignment to `__proto__` would make no member.
    else if (name === "__proto__") result = { ...result, [name]: mergePatch(undefined, value) };
    else result[name] = mergePatch(undefined, value);
  }
  return result;
}

/** @param {unknown} value */
function isObject(value) {
  return typeof value === "object" && value !== null && Object.getPrototypeOf(value) === Object.prototype;
}

/** @param {any} value A state, which the next delta builds on, and which the application must therefore not change. */
function freeze(value) {
  if (!Object.isFrozen(value)) Object.values(Object.freeze(value)).forEach(freeze);
  return value;
}

/** @param {Message} subscription */
function subscriptionKey({ clientId, topic }) {
  return JSON.stringify([clientId, topic]);
}

/** Browsers do not offer `crypto.randomUUID` to pages that came over plain HTTP. */
function randomId() {
  const words = crypto.getRandomValues(new Uint32Array(4));
  return Array.from(words, (word) => word.toString(16).padStart(8, "0")).join("");
}

function closed() {
  return new MillraceError("closed", "the client is closed");
}

/** @param {Api.Draft} input */
function encodeEvent(input) {
  /** @type {Message} */
  const event = { ...input, specversion: input.specversion ?? "1.0", id: input.id ?? randomId() };
  for (const name in event) {
    // An attribute's only kind of number is a 32-bit integer. Filters read others from strings.
    const value = event[name];
    if (name !== "data" && (typeof value === "bigint" || value instanceof Decimal)) event[name] = String(value);
  }
  if (isBytes(event.data) && event.data_base64 !== undefined) {
    throw new TypeError("an event cannot have both bytes as data, and data_base64");
  }
  return encodeBytes(event);
}

/** @returns {value is ArrayBufferLike | ArrayBufferView} */
function isBytes(/** @type {any} */ value) {
  return ArrayBuffer.isView(value) || /^(Shared)?ArrayBuffer$/.test(value?.[Symbol.toStringTag] ?? "");
}

/** @param {Message} event */
function encodeBytes(event) {
  const { data } = event;
  if (!isBytes(data)) return event;
  const bytes = ArrayBuffer.isView(data) ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength) : new Uint8Array(data);
  let text = "";
  // Convert in pieces, since the number of arguments in a call is limited.
  for (let at = 0; at < bytes.length; at += 8192) {
    text += Reflect.apply(String.fromCharCode, undefined, bytes.subarray(at, at + 8192));
  }
  return { ...event, data: undefined, data_base64: btoa(text) };
}

/**
 * A copy of the event has only `data`, which may thus be replaced. As JSON, it is still a CloudEvent.
 * @param {Message} event
 */
function decodeBytes(event) {
  const text = atob(event.data_base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  event.data = bytes;
  Object.defineProperties(event, {
    data_base64: { enumerable: false, writable: false },
    toJSON: { value: () => encodeBytes({ ...event }) },
  });
}

/**
 * As `JSON.parse`, but a number that a double cannot hold becomes a `BigInt` or a `Decimal`.
 * @param {string} text
 * @param {boolean} hasDecimals Whether each number that is not written as an integer becomes a `Decimal`.
 * @returns {Message}
 */
function parse(text, hasDecimals) {
  const rounded = JSON.parse(text);
  const quoted = hasDecimals || LONG_NUMBER.test(text) ? quoteWideNumbers(text, hasDecimals) : text;
  return quoted.length === text.length ? rounded : restoreNumbers(rounded, JSON.parse(quoted));
}

/**
 * @param {string} json Known to be valid.
 * @param {boolean} hasDecimals
 */
function quoteWideNumbers(json, hasDecimals) {
  // An escape is a token of its own, so that no string is too long for the matcher's stack.
  const tokens = /\\.|"|-?\d[\d.eE+-]*/g;
  let [quoted, copied, isInString] = ["", 0, false];
  for (let match; (match = tokens.exec(json)); ) {
    const [token] = match;
    if (token === '"') {
      isInString = !isInString;
    } else if (!isInString && ((hasDecimals && !isIntegerText(token)) || !fitsDouble(token))) {
      quoted += `${json.slice(copied, match.index)}"${token}"`;
      copied = tokens.lastIndex;
    }
  }
  return quoted + json.slice(copied);
}

/** @param {string} text Whether this number, read as a double and written again, has the same value. */
function fitsDouble(text) {
  const double = Number(text);
  if (isIntegerText(text)) return Number.isSafeInteger(double);
  const written = String(double);
  return written === text || (Number.isFinite(double) && normalize(written) === normalize(text));
}

/** @param {string} text */
function isIntegerText(text) {
  return !/[.eE]/.test(text);
}

/** @param {string} text Gives one spelling for each size of number: significant digits and an exponent. */
function normalize(text) {
  const [, whole, fraction = "", exponent = "0"] = JSON_NUMBER.exec(text) ?? [];
  const digits = whole + fraction;
  const first = digits.search(/[1-9]/);
  let end = digits.length;
  while (digits[end - 1] === "0") end--;
  return first < 0 ? "0" : `${digits.slice(first, end)}e${Number(exponent) + whole.length - first}`;
}

/**
 * Where one parse has a number and the other a string, that string is the number's text.
 * @param {any} rounded
 * @param {any} quoted
 */
function restoreNumbers(rounded, quoted) {
  if (typeof rounded === "number" && typeof quoted === "string") {
    return isIntegerText(quoted) ? BigInt(quoted) : new Decimal(quoted);
  }
  if (typeof rounded === "object" && rounded !== null) {
    for (const key of Object.keys(rounded)) rounded[key] = restoreNumbers(rounded[key], quoted[key]);
  }
  return rounded;
}

/** @type {typeof Api.stringify} */
export function stringify(value) {
  return isPlain(value, 0) ? JSON.stringify(value) : write(value, "", []);
}

/**
 * Whether `JSON.stringify` is sure to write it unchanged.
 * @param {any} value
 * @param {number} depth
 * @returns {boolean}
 */
function isPlain(value, depth) {
  if (typeof value === "string" || typeof value === "boolean" || value === null) return true;
  if (typeof value !== "object") return Number.isFinite(value);
  if (depth > PLAIN_DEPTH_MAX || value.toJSON !== undefined) return false;
  if (Array.isArray(value)) {
    for (const element of value) if (!isPlain(element, depth + 1)) return false;
    return true;
  }
  if (Object.getPrototypeOf(value) !== Object.prototype) return false;
  for (const key in value) if (value[key] !== undefined && !isPlain(value[key], depth + 1)) return false;
  return true;
}

/**
 * @param {any} given
 * @param {string} path
 * @param {unknown[]} parents
 * @returns {string}
 */
function write(given, path, parents) {
  /** @type {(what: string) => TypeError} */
  const invalid = (what) => new TypeError(`${path.replace(/^\./, "") || "the value"} is ${what}`);
  if (isBytes(given)) throw invalid("bytes, which can only be the whole of an event's data");
  if (given instanceof Date && Number.isNaN(given.getTime())) throw invalid("an invalid Date");
  if (parents.includes(given)) throw invalid("part of a cycle");
  const value = typeof given?.toJSON === "function" && !(given instanceof Decimal) ? given.toJSON() : given;
  if (typeof value === "bigint" || value instanceof Decimal) return String(value);
  if (typeof value !== "object" || value === null) {
    if (isPlain(value, 0)) return JSON.stringify(value);
    throw invalid(`${typeof value === "function" ? "a function" : String(value)}, which JSON cannot hold`);
  }
  const inner = [...parents, given];
  if (Array.isArray(value)) {
    return `[${Array.from(value, (element, index) => write(element, `${path}[${index}]`, inner)).join(",")}]`;
  }
  const entries = Object.entries(value);
  // An instance that shows no properties keeps its content elsewhere.
  const isOpaque = entries.length === 0 && Object.getPrototypeOf(Object.getPrototypeOf(value) ?? value) !== null;
  if (isOpaque || Object.prototype.toString.call(value) !== "[object Object]") {
    throw invalid(`an instance of ${value.constructor?.name}, which JSON cannot hold`);
  }
  const members = entries
    .filter(([, member]) => member !== undefined)
    .map(([key, member]) => `${JSON.stringify(key)}:${write(member, `${path}.${key}`, inner)}`);
  return `{${members.join(",")}}`;
}
