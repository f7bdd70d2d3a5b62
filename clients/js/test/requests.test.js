// Publishing and subscriptions, against the real broker.

import assert from "node:assert/strict";
import { test } from "node:test";

import { WebSocket as WsPackage } from "ws";

import { becomes, connect, draft, follow, range, startBroker, startProxy } from "./harness.js";

const ORDERS = { clientId: "desk", topic: "orders", mode: "LOAD_BALANCE" };

async function subscriber(t, url, subscription = ORDERS) {
  const deliveries = [];
  const client = connect(t, url, { onDelivery: (delivery) => deliveries.push(delivery) });
  await client.subscribe(subscription);
  const got = (expected) => becomes(() => deliveries.map(({ event }) => event.data), expected);
  return { client, deliveries, got };
}

for (const [name, WebSocket] of [["Node's", undefined], ["the ws package's", WsPackage]]) {
  test(`pipelined publishes keep their order on ${name} WebSocket`, async (t) => {
    const client = connect(t, (await startBroker(t)).url, { WebSocket });
    const { reaches, shows } = follow(client, { topic: "fx" });
    await reaches("live");
    const receipts = await Promise.all(range(1, 201).map((n) => client.publish("fx", draft(n))));
    assert.deepEqual(receipts.map(({ offset }) => offset), range(1, 201));
    await shows(["live", ...range(1, 201)]);
  });
}

test("an error rejects its own request and no other", async (t) => {
  const client = connect(t, (await startBroker(t)).url);
  const [bad, good] = [client.publish("fx", { type: "test" }), client.publish("fx", draft(1))];
  await assert.rejects(bad, { name: "MillraceError", code: "invalid_event", message: /source/ });
  assert.equal((await good).offset, 1);
});

test("a publish waits for a connection, and is not repeated after losing one", async (t) => {
  const broker = await startBroker(t);
  const proxy = await startProxy(t, broker);
  const client = connect(t, proxy.url);
  await client.publish("fx", draft("queued"));
  proxy.silence();
  const lost = client.publish("fx", draft("lost"));
  await broker.kill();
  await assert.rejects(lost, { code: "connection_lost" });
  const waiting = client.publish("fx", draft("waiting"));
  proxy.renew();
  await broker.start();
  assert.equal((await waiting).offset, 2);
});

test("deliveries are acked, retried and dead-lettered", async (t) => {
  const broker = await startBroker(t);
  const { client, deliveries, got } = await subscriber(t, broker.url);
  const deadLetters = follow(client, { topic: "orders_DLQ" });
  await deadLetters.reaches("live");
  await broker.publish("orders", draft("good"), draft("bad"));
  await got(["good", "bad"]);
  assert.equal(await client.ack(deliveries[0].deliveryId), 1);
  await client.nack(deliveries[1].deliveryId, { delayMs: 0 });
  await got(["good", "bad", "bad"]);
  assert.equal(deliveries[2].attempt, 2);
  await client.nack(deliveries[2].deliveryId, { requeue: false });
  await deadLetters.shows(["live", "bad"]);
  await assert.rejects(client.nack(deliveries[0].deliveryId), { code: "unknown_delivery" });
});

test("a delivery's nack and extend apply to its own attempt only", async (t) => {
  const broker = await startBroker(t);
  const { deliveries, got } = await subscriber(t, broker.url, { ...ORDERS, ackTimeoutMs: 600_000 });
  await broker.publish("orders", draft("job"));
  await got(["job"]);
  const [first] = deliveries;
  assert.equal(structuredClone(first).attempt, 1);
  await first.extend();
  await first.extend(1);
  await got(["job", "job"]);
  await assert.rejects(first.extend(), { code: "stale_attempt" });
  await assert.rejects(first.nack({ requeue: false }), { code: "stale_attempt" });
  await deliveries[1].nack();
  await got(["job", "job", "job"]);
  const { attempt, ack, extend } = deliveries[2];
  assert.deepEqual([attempt, await ack()], [3, 1]);
  await assert.rejects(extend(), { code: "unknown_delivery" });
});

test("an ordered subscription has one event of a key in flight", async (t) => {
  const broker = await startBroker(t);
  const { deliveries, got } = await subscriber(t, broker.url, { ...ORDERS, ordered: true });
  await broker.publish("orders", ...["a1", "a2", "b1"].map((job) => draft(job, { partitionkey: job[0] })));
  await got(["a1", "b1"]);
  await deliveries[0].ack();
  await got(["a1", "b1", "a2"]);
});

test("the broker takes every option of a subscription and of a feed", async (t) => {
  const broker = await startBroker(t);
  const limits = { ackTimeoutMs: 60_000, maxAttempts: 3, maxInFlight: 5, maxBacklogBytes: 1 << 20, overflow: "reject" };
  const choices = { group: "g", exclusive: false, ordered: false, filter: "TRUE", start: 1n, respectTtl: true };
  const { client, got } = await subscriber(t, broker.url, { ...ORDERS, ...limits, ...choices });
  await broker.publish("orders", draft(1, { subject: "a" }));
  await got([1]);
  const selection = { topic: "orders", subject: "a", filter: "TRUE" };
  await follow(client, { ...selection, snapshot: true, partial: true, conflate: true, interval: 1 }).shows([1, "live"]);
  await follow(client, { ...selection, history: 1 }).shows([1, "live"]);
});

test("a subscription is renewed after a restart, unless it was ended", async (t) => {
  const broker = await startBroker(t);
  const { client, deliveries, got } = await subscriber(t, broker.url);
  await client.subscribe({ ...ORDERS, topic: "ended" });
  await client.unsubscribe({ ...ORDERS, topic: "ended" });
  await broker.publish("orders", draft(1));
  await got([1]);
  await broker.kill();
  await broker.start();
  await got([1, 1]);
  assert.equal(deliveries[1].deliveryId, deliveries[0].deliveryId);
  await broker.publish("ended", draft("unwanted"));
  await broker.publish("orders", draft(2));
  await got([1, 1, 2]);
});

test("a client without feeds keeps a quiet link and drops a dead one", async (t) => {
  const proxy = await startProxy(t, await startBroker(t));
  let [answers, drops] = [0, 0];
  class Counting extends WebSocket {
    constructor(url) {
      super(url);
      this.addEventListener("message", ({ data }) => (answers += JSON.parse(data).op === "ok"));
    }
  }
  connect(t, proxy.url, { WebSocket: Counting, heartbeat: 100, onDisconnect: () => drops++ });
  await becomes(() => answers >= 3, true);
  const before = drops;
  proxy.silence();
  await becomes(() => drops, before + 1);
});
