// The client and the console against two real instances. docs/cluster.md says how to start the servers.

import assert from "node:assert/strict";
import { test } from "node:test";

import { becomes, connect, draft, eventually, follow, launchChromium, range, startBroker } from "./harness.js";

const { MILLRACE_TEST_KAFKA: kafka, MILLRACE_TEST_ETCD: etcd } = process.env;
const needs = { skip: !(kafka && etcd) && "needs Kafka and etcd" };

function startCluster(t) {
  const settings = [
    "eventmesh.storage.type=kafka",
    `kafka.bootstrap.servers=${kafka}`,
    "eventmesh.meta.type=etcd",
    `eventmesh.meta.addr=${etcd}`,
    "millrace.cluster.secret=open sesame",
    "millrace.cluster.keepalive.interval=1s",
    `millrace.namespace=${crypto.randomUUID()}`,
  ];
  return Promise.all(["a", "b"].map((id) => startBroker(t, ...settings, `eventmesh.instance.id=${id}`)));
}

const ticks = (from, to) => range(from, to).map((number) => draft(number, { subject: `s${number % 7}` }));
const numbers = (log) => log.filter(Number.isInteger).sort((a, b) => a - b);

test("feeds and a subscription go on at another instance when theirs is killed", needs, async (t) => {
  const [first, second] = await startCluster(t);
  const delivered = new Set();
  const client = connect(t, [first.url, second.url], { onDelivery: ({ event }) => delivered.add(event.data) });
  const feeds = ["fx/a", "fx/*"].map((topic) => follow(client, { topic }));
  await Promise.all(feeds.map(({ reaches }) => reaches("live")));
  await client.subscribe({ clientId: "w", topic: "fx/a", mode: "BROADCAST" });
  await second.publish("fx/a", ...ticks(0, 20));
  for (const { log } of feeds) await becomes(() => numbers(log), range(0, 20));

  await first.kill();
  await second.publish("fx/a", ...ticks(20, 40));
  await becomes(() => numbers([...delivered]), range(0, 40));
  for (const { log } of feeds) {
    await becomes(() => numbers(log), range(0, 40));
    assert.deepEqual(log.filter((entry) => !Number.isInteger(entry)), ["live", "stale", "live"]);
  }
});

test("the console lists the instances, and drops one that has gone", needs, async (t) => {
  const [first, second] = await startCluster(t);
  const browser = await launchChromium();
  t.after(() => browser.close());
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${first.adminPort}/console/#cluster`);
  const column = (number) => page.locator(`#member-list td:nth-child(${number})`).allTextContents();
  await becomes(() => column(1), ["a", "b"]);
  await becomes(() => column(4), ["up", "up"]);
  await eventually(async () => assert.match(String(await column(2)), /leader/));
  second.signal("SIGTERM");
  await becomes(() => column(1), ["a"]);
});
