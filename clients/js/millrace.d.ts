/** A broker's traffic port, as an `http`, `https`, `ws` or `wss` URL. `/ws` is added if it is missing. */
export type Server = string | URL;

/** As much of the standard `WebSocket` as the client uses. */
export interface Socket {
  addEventListener(type: "open" | "message" | "error" | "close", listener: (event: any) => void): void;
  send(text: string): void;
  close(): void;
}

/** Returns a token that is valid now. It is called before each connect, and when the broker warns that a JWT is about to expire. */
export type TokenSource = () => string | Promise<string>;

export interface ClientOptions {
  /** A user's token or a JWT, for a broker with an access file. Only a function can renew one that expires. */
  token?: string | TokenSource;
  /** Default: the runtime's own. */
  WebSocket?: new (url: string) => Socket;
  /** Milliseconds between signs of life; 5000 by default, at least 100. Three missed in a row end a connection. */
  heartbeat?: number;
  /** The wait before a reconnect is random, up to a ceiling that starts at this many milliseconds (250)... */
  backoffMin?: number;
  /** ...and doubles with each failure, up to this many (10,000). */
  backoffMax?: number;
  /** Every number that has a fraction or an exponent arrives as a `Decimal`, with the digits that it was sent with: `41.50` stays `41.50`. */
  decimals?: boolean;
  /** The URL does not include the token. */
  onConnect?(url: string): void;
  onDisconnect?(): void;
  /** Gets the deliveries of all this client's subscriptions. */
  onDelivery?(delivery: Delivery): void;
  /** Gets errors that belong to no promise or feed, such as that of a renewed subscription or token. Default: `console.error`. */
  onError?(error: MillraceError): void;
}

/** A JSON number that is kept as its text, because a double would round it. */
export class Decimal {
  /** Throws a `TypeError` unless `text` is a JSON number, such as `1500.25` or `1.5E+3`. */
  constructor(text: string);
  readonly text: string;
  toString(): string;
  /** `JSON.stringify` writes it as a string. `publish` and `stringify` write it as a number. */
  toJSON(): string;
  /** The nearest double, which is what JavaScript's operators work on. */
  valueOf(): number;
}

/** As `JSON.stringify`, but writes a `bigint` or a `Decimal` as a number, and throws a `TypeError` for what JSON cannot hold. */
export function stringify(value: unknown): string;

/** An event to publish. `specversion` defaults to `1.0`, and `id` to a random one. */
export interface Draft<Data = unknown> {
  specversion?: string;
  id?: string;
  source: string;
  type: string;
  subject?: string;
  time?: string;
  /**
   * JSON, in which a number may be a `bigint` or a `Decimal`; or bytes, as an `ArrayBuffer` or any view of one.
   * Bytes arrive as a `Uint8Array`, an integer beyond `Number.MAX_SAFE_INTEGER` as a `bigint`, and another number that a double would round as a `Decimal`.
   */
  data?: Data;
  /** `false` leaves the subject's snapshot alone. */
  emretain?: boolean | string;
  /** `true` removes the subject from the snapshot. */
  emdelete?: boolean | string;
  /** `true` says that `data` is the subject's whole state, and no patch. */
  emreplace?: boolean | string;
  /** The broker sets it on a subject's last event when that event's publisher has died. */
  emstale?: boolean | string;
  /** On a feed with `batches`, the broker sets it on all events of a batch but the last. */
  emmore?: boolean;
  /** The broker sets it on a backend's record that came after a newer one of its subject, and left the snapshot alone. */
  emlate?: boolean;
  /** An extension. A `bigint` or a `Decimal` is sent as a string. */
  [attribute: string]: unknown;
}

export interface CloudEvent<Data = unknown> extends Draft<Data> {
  specversion: string;
  id: string;
  /** How `data` arrived, if it is bytes. It is not enumerable, so a copy of the event has only `data`. */
  readonly data_base64?: string;
}

export interface Receipt {
  offset: number;
  cursor: string;
  /** Whether the broker had this `source` and `id` already, within its `dedup.window`. */
  duplicate: boolean;
}

/** CloudEvents SQL, a filter of the CloudEvents Subscriptions API, or a list of those that must all hold. */
export type Filter = string | Dialect | Dialect[];

export type Dialect =
  | { exact: Record<string, string> }
  | { prefix: Record<string, string> }
  | { suffix: Record<string, string> }
  | { all: Dialect[] }
  | { any: Dialect[] }
  | { not: Dialect }
  | { sql: string };

export interface FeedOptions<Data = unknown> {
  /** A name or a pattern. */
  topic: string;
  /** A name or a pattern. */
  subject?: string;
  /** In place of `subject`, a watch list of up to 100,000 names and patterns, which the feed's `update` changes. */
  subjects?: Iterable<string>;
  filter?: Filter;
  /** Begin with the newest event of each subject. */
  snapshot?: boolean;
  /** Accept a snapshot from which the broker has evicted subjects. Without it, such a snapshot ends the feed with `snapshot_incomplete`. */
  partial?: boolean;
  /** Begin with up to this many cached events of each subject. */
  history?: number;
  /** Begin after this cursor. It overrides `snapshot` and `history`. */
  after?: string;
  /** While behind, get only the newest event of each subject. */
  conflate?: boolean;
  /** Get at most one event of each subject in this many milliseconds, ending on the newest. */
  interval?: number;
  /** Get only these members of `data`, and no event that has none of them. */
  fields?: string[];
  /** The broker sends only what has changed. `onEvent` still gets each subject's whole state, which is frozen. */
  delta?: boolean;
  /** The events of a published batch wait for its end, and then come in one task. */
  batches?: boolean;
  onEvent(event: CloudEvent<Data>, message: FeedEvent<Data>): void;
  /** The feed has caught up: at first, and again after each `onStale` or `onResync`, and after the snapshots of added subjects. */
  onLive?(): void;
  /**
   * Discard all that the feed has delivered. It starts over, with a snapshot if the broker asked for this. Treat every reason alike. The broker's
   * include `retention`, `other_history`, `mid_snapshot`, `rights_changed`, `topic_deleted` and `subject_expired`; the client's own is `interrupted`.
   */
  onResync?(reason: string): void;
  /** The broker or its backend is unreachable, so what the feed has delivered may be out of date. */
  onStale?(): void;
  /** The broker refused the feed or ended it, as with `forbidden` or `snapshot_incomplete`, and it is closed for good. Default: the client's `onError`. */
  onError?(error: MillraceError): void;
}

export interface FeedEvent<Data = unknown> {
  topic: string;
  offset: number;
  /** Set only with a backend. `offset` is then the backend's offset in this partition. */
  partition?: number;
  cursor: string;
  /** Absent once the feed is live. */
  kind?: "snapshot" | "history" | "recovered";
  event: CloudEvent<Data>;
  /** With `delta`, what has changed, as a JSON merge patch. Absent if the broker has sent the whole state. */
  patch?: Partial<Data>;
}

export interface FeedUpdate {
  /** New entries of `subjects`. They start with their snapshots, if the feed asked for one. */
  add?: Iterable<string>;
  remove?: Iterable<string>;
  interval?: number;
}

export type FeedState = "syncing" | "live" | "stale" | "closed";

export interface Feed {
  readonly state: FeedState;
  /** Where a reconnect would resume. Pass it as `after` to go on in another process or page. */
  readonly cursor: string | undefined;
  /** Resolves when the change is in force, which waits until the feed is live. From then on, no event of a removed subject comes. */
  update(change: FeedUpdate): Promise<void>;
  /** None of the feed's callbacks is called after this. */
  close(): void;
}

export interface DemandOptions {
  topic: string;
  /** A subject or a pattern has readers. `>` stands for a feed of all subjects. */
  onWanted?(subject: string): void;
  /** It has had none for a second, or the link has broken. */
  onUnwanted?(subject: string): void;
  /** The broker refused the demand or ended it, and it is closed for good. Default: the client's `onError`. */
  onError?(error: MillraceError): void;
}

export interface Demand {
  /** The subjects and patterns that have readers. */
  readonly wanted: ReadonlySet<string>;
  close(): void;
}

export interface WillOptions {
  /** Also set `emstale` on each subject whose snapshot has the will's `source`. */
  stale?: boolean;
  /** The broker pings this often, in milliseconds, and takes the client for dead after three pings without an answer. */
  heartbeat?: number;
}

export interface Subscription {
  clientId: string;
  /** A name or a pattern. */
  topic: string;
  mode: "BROADCAST" | "MULTICAST" | "LOAD_BALANCE";
  group?: string;
  exclusive?: boolean;
  /** A `partitionkey` never has two events in flight. */
  ordered?: boolean;
  filter?: Filter;
  /** `earliest`, `latest`, the first offset wanted, or an RFC 3339 time. */
  start?: string | number | bigint;
  ackTimeoutMs?: number;
  maxAttempts?: number;
  maxInFlight?: number;
  respectTtl?: boolean;
  maxBacklogBytes?: number;
  overflow?: "reject" | "drop-oldest";
}

export interface NackOptions {
  delayMs?: number;
  /** `false` sends the event to the dead-letter topic at once. */
  requeue?: boolean;
}

/** Its methods need no `this`. Once a later attempt is running, `nack` and `extend` reject with `stale_attempt`, and leave that one alone. */
export interface Delivery {
  deliveryId: string;
  topic: string;
  offset: number;
  /** Set only with a backend. `offset` is then the backend's offset in this partition. */
  partition?: number;
  /** Counts from 1. */
  attempt: number;
  event: CloudEvent;
  /** Resolves to 1, or to 0 if it was settled already. */
  ack(): Promise<number>;
  nack(options?: NackOptions): Promise<void>;
  /** Gives this attempt `timeoutMs` from now, by default the subscription's `ackTimeoutMs`. Rejects with `unknown_delivery` if it is settled. */
  extend(timeoutMs?: number): Promise<void>;
}

export class MillraceError extends Error {
  constructor(code: string, message: string);
  /** One of the broker's codes, or the client's own `connection_lost`, `queue_full`, `too_large`, `token_failed` or `closed`. */
  readonly code: string;
}

/** A connection that reconnects, with its feeds and subscriptions, until it is closed. An unknown option, in any call, is a `TypeError`. */
export class Client {
  /** Connects to the first server, and after each failure to the next. */
  constructor(servers: Server | Server[], options?: ClientOptions);
  readonly connected: boolean;
  feed<Data = unknown>(options: FeedOptions<Data>): Feed;
  /** Waits for a connection if need be. It is never sent twice: after `connection_lost`, the outcome is unknown. An array is stored whole or not at all. */
  publish(topic: string, event: Draft | Draft[]): Promise<Receipt>;
  /** Leaves an event that the broker publishes when the connection ends, also by `close`. It replaces one with the same topic, `source` and `subject`. */
  will(topic: string, event: Draft, options?: WillOptions): Promise<void>;
  /** Removes the client's wills for a topic, and resolves to how many there were. */
  withdraw(topic: string): Promise<number>;
  /** Asks which subjects of a topic have readers, now and from now on. */
  demand(options: DemandOptions): Demand;
  subscribe(subscription: Subscription): Promise<void>;
  unsubscribe(subscription: { clientId: string; topic: string }): Promise<void>;
  /** Resolves to how many of these were still unsettled. */
  ack(deliveryIds: string | string[]): Promise<number>;
  /** Without `attempt`, it applies to whichever attempt is running. A delivery's own `nack` fills that in. */
  nack(deliveryId: string, options?: NackOptions & { attempt?: number }): Promise<void>;
  /** As a delivery's `extend`, with `attempt` as for `nack`. */
  extend(deliveryId: string, options?: { timeoutMs?: number; attempt?: number }): Promise<void>;
  /** Replaces the option `token`, on this connection and later ones. If the broker refuses it, the old one stays. */
  auth(token: string | TokenSource): Promise<void>;
  /** Closes the feeds and rejects what is unanswered. Subscriptions stay on the broker. */
  close(): void;
}
