// Deltas, watch lists, whole batches, wills and demand.

import assert from "node:assert/strict";
import { test } from "node:test";

import { Decimal, stringify } from "../millrace.js";
import { becomes, connect, draft, follow, range, startBroker, startProxy } from "./harness.js";

test("deltas arrive as whole states, with their digits, also after a reconnect", async (t) => {
  const broker = await startBroker(t);
  const proxy = await startProxy(t, broker);
  const [publisher, seen] = [connect(t, broker.url), []];
  const onEvent = ({ data }, { patch }) => seen.push(stringify([data, patch ?? null]));
  const { reaches } = follow(connect(t, proxy.url, { decimals: true }), { topic: "fx", delta: true, onEvent });
  await reaches("live");
  const publish = (bid, more) => publisher.publish("fx", draft({ bid: new Decimal(bid), ...more }, { subject: "A" }));
  await publish("1.10", { book: { a: 1, b: 2 } });
  await publish("1.10", { book: { a: 1 }, ["__proto__"]: 3 });
  await becomes(() => seen.length, 2);
  proxy.renew();
  await publish("1.20");
  await becomes(() => seen, [
    '[{"bid":1.10,"book":{"a":1,"b":2}},null]',
    '[{"bid":1.10,"book":{"a":1},"__proto__":3},{"book":{"b":null},"__proto__":3}]',
    '[{"bid":1.20},null]',
  ]);
});

test("an edited watch list outlives its connection, and one that is too large ends its feed", async (t) => {
  const broker = await startBroker(t);
  const proxy = await startProxy(t, broker);
  const publish = (n) => broker.publish("fx", ...["A", "B"].map((subject) => draft(subject + n, { subject })));
  await publish(1);
  const client = connect(t, proxy.url);
  const { feed, shows } = follow(client, { topic: "fx", subjects: ["A"], snapshot: true });
  await feed.update({ add: ["B"], remove: ["A"] });
  await shows(["A1", "live", "B1", "live"]);
  proxy.silence();
  await publish(2);
  proxy.renew();
  await shows(["A1", "live", "B1", "live", "stale", "B2", "live"]);
  await assert.rejects(feed.update({ add: ["a/>/b"] }), { code: "invalid_parameter" });
  await assert.rejects(feed.update({ add: "A" }), TypeError);

  const subjects = range(0, 30_000).map((n) => String(n).padStart(100, "0"));
  await follow(connect(t, broker.url), { topic: "fx", subjects }).shows(["too_large"]);
});

test("a batch is delivered in one task", async (t) => {
  const broker = await startBroker(t);
  const [client, counts] = [connect(t, broker.url), new Set()];
  let count = 0;
  const onEvent = () => (count++, queueMicrotask(() => counts.add(count)));
  await follow(client, { topic: "fx", batches: true, onEvent }).reaches("live");
  await client.publish("fx", range(0, 1000).map(() => draft("x".repeat(1000))));
  await becomes(() => [...counts], [1000]);
});

test("wills and demand are renewed after a crash, and a withdrawn will is not", async (t) => {
  const broker = await startBroker(t, "millrace.will.grace=1h");
  const [publisher, news] = [connect(t, broker.url), []];
  for (const topic of ["withdrawn", "fx"]) await publisher.will(topic, draft(topic, { subject: "A" }));
  assert.equal(await publisher.withdraw("withdrawn"), 1);
  publisher.demand({ topic: "fx", onWanted: (it) => news.push(`+${it}`), onUnwanted: (it) => news.push(`-${it}`) });
  const { log, reaches } = follow(connect(t, broker.url), { topic: "*", subject: "A", onStale() {}, onLive() {}, onResync() {} });
  await becomes(() => news, ["+A"]);
  await broker.kill();
  await broker.start();
  await becomes(() => news, ["+A", "-A", "+A"]);
  await publisher.publish("other", draft(0));
  await reaches("live");
  publisher.close();
  await becomes(() => log, ["fx"]);
});
