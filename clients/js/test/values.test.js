// Bytes and numbers, out and in, against the real broker.

import assert from "node:assert/strict";
import { test } from "node:test";
import { runInNewContext } from "node:vm";

import { Decimal, stringify } from "../millrace.js";
import { becomes, connect, draft, follow, range, startBroker } from "./harness.js";

/** A broker, and a client that gathers the events of the topic `values`. */
async function gathering(t) {
  const broker = await startBroker(t);
  const [client, events] = [connect(t, broker.url), []];
  await follow(client, { topic: "values", onEvent: (event) => events.push(event) }).reaches("live");
  const arrived = (count) => becomes(() => events.length, count).then(() => events);
  return { broker, client, arrived };
}

/** Publishes `data` as this very text. */
async function post(broker, data, attributes = '"subject":"s"') {
  const body = `{"specversion":"1.0","id":"${crypto.randomUUID()}","source":"/test","type":"test",${attributes},"data":${data}}`;
  const headers = { "content-type": "application/cloudevents+json", connection: "close" };
  const response = await fetch(`${broker.url}/events/publish?topic=values`, { method: "POST", headers, body });
  assert.equal(response.status, 202, await response.text());
}

/** The topic's snapshot, as the broker writes it. */
const stored = async (broker, topic) =>
  (await fetch(`${broker.url}/snapshot?topic=${topic}`, { headers: { connection: "close" } })).text();

test("bytes of every kind travel as data_base64 and arrive as a Uint8Array", async (t) => {
  const { broker, client, arrived } = await gathering(t);
  const large = Uint8Array.from(range(0, 300_000), (n) => n % 251);
  const four = new Uint8Array([0, 128, 255, 7]);
  const cases = [
    [four, four],
    [Buffer.from(four), four],
    [four.buffer, four],
    [four.subarray(1, 3), [128, 255]],
    [new DataView(four.buffer, 2), [255, 7]],
    [new Uint16Array(four.buffer, 2, 1), [255, 7]],
    [new SharedArrayBuffer(2), [0, 0]],
    [runInNewContext("new Uint8Array([9]).buffer"), [9]],
    [new Uint8Array(0), []],
    [large, large],
  ];
  for (const [data] of cases) await client.publish("values", draft(data));
  const events = await arrived(cases.length);
  assert.deepEqual(events.map(({ data }) => data), cases.map(([, bytes]) => new Uint8Array(bytes)));

  const [first] = events;
  const wire = { specversion: "1.0", id: first.id, source: "/test", type: "test", data_base64: "AID/Bw==" };
  assert.equal(first.data_base64, wire.data_base64);
  assert.deepEqual([JSON.parse(JSON.stringify(first)), JSON.parse(stringify(first))], [wire, wire]);
  await client.publish("same", first);
  await client.publish("copies", { ...first, subject: "kept" });
  await client.publish("copies", { ...first, subject: "replaced", data: "text" });
  const copies = await stored(broker, "copies");
  assert.match(copies, /"data_base64":"AID\/Bw=="/);
  assert.match(copies, /"data":"text"/);
  await assert.rejects(client.publish("copies", { ...first, data_base64: "AA==" }), /both bytes/);
});

test("a number arrives as a double only if that holds it, and is published on unchanged", async (t) => {
  const { broker, client, arrived } = await gathering(t);
  const doubles = ["9007199254740991", "0.30000000000000004", "1.5000000000000000000", "1e308", "5e-324", "0e999", "-1.5E+3"];
  const integers = ["9007199254740992", "-9007199254740993", "18446744073709551615", "1".repeat(400)];
  const decimals = ["0.10000000000000001", "9007199254740993.0", "9007199254740993e0", "1e309", "-1E-400", "1.2345e-320"];
  const cases = [
    ...doubles.map((text) => [text, Number(text)]),
    ...integers.map((text) => [text, BigInt(text)]),
    ...decimals.map((text) => [text, new Decimal(text)]),
  ];
  for (const [text] of cases) await post(broker, text);
  const nested = String.raw`{"a\"":[1,-9007199254740993,{"__proto__":1e400}],"b\\":":9007199254740993","c":"9007199254740993"}`;
  await post(broker, nested);
  const events = await arrived(cases.length + 1);
  assert.deepEqual(events.slice(0, -1).map(({ data }) => data), cases.map(([, value]) => value));

  await client.publish("copies", events.at(-1));
  assert.ok((await stored(broker, "copies")).includes(`"data":${nested}`));
});

test("snapshots and deliveries keep bytes and numbers too", async (t) => {
  const broker = await startBroker(t);
  const delivered = [];
  const client = connect(t, broker.url, { onDelivery: ({ event }) => delivered.push(event.data) });
  await client.subscribe({ clientId: "c", topic: "values", mode: "MULTICAST" });
  const all = [new Uint8Array([255]), { order: 2n ** 63n, price: new Decimal("0.123456789012345678901") }];
  for (const [index, data] of all.entries()) await client.publish("values", draft(data, { subject: `s${index}` }));
  await becomes(() => delivered, all);
  await follow(client, { topic: "values", snapshot: true }).shows([...all, "live"]);
});

test("a wide attribute goes as a string, which a filter compares as a number", async (t) => {
  const client = connect(t, (await startBroker(t)).url);
  const onEvent = ({ notional }) => log.push(notional);
  const { log, reaches, shows } = follow(client, { topic: "values", filter: "notional > 1000", onEvent });
  await reaches("live");
  for (const notional of [999n, 9_000_000_000n, new Decimal("1500.25")]) await client.publish("values", draft(1, { notional }));
  await shows(["live", "9000000000", "1500.25"]);
});

test("what JSON cannot hold is refused with its path, and the client goes on", async (t) => {
  const { client, arrived } = await gathering(t);
  const cycle = { list: [] };
  cycle.list.push(cycle);
  class Hidden {
    #value = 1;
    get value() {
      return this.#value;
    }
  }
  for (const [data, message] of [
    [NaN, /^event\.data is NaN/],
    [{ a: [1, -Infinity] }, /^event\.data\.a\[1\] is -Infinity/],
    [new Map([[1, 2]]), /Map/],
    [{ a: new Set([1]) }, /Set/],
    [Object.assign(new Error("no"), { code: 1 }), /Error/],
    [/a/, /RegExp/],
    [Promise.resolve(1), /Promise/],
    [new Blob(["a"]), /Blob/],
    [new Hidden(), /Hidden/],
    [new Date(NaN), /invalid Date/],
    [[undefined], /\[0\] is undefined/],
    [new Array(1), /\[0\] is undefined/],
    [{ a() {} }, /a function/],
    [Symbol("a"), /Symbol/],
    [{ toJSON: () => NaN }, /NaN/],
    [{ a: Buffer.from("a") }, /data\.a is bytes/],
    [cycle, /data\.list\[0\] is part of a cycle/],
  ]) {
    await assert.rejects(client.publish("values", draft(data)), { name: "TypeError", message });
  }
  await assert.rejects(client.publish("values", draft(1, { size: NaN })), /event\.size is NaN/);
  assert.throws(() => new Decimal('1,"a":2'), TypeError);
  await client.publish("values", draft("good"));
  assert.equal((await arrived(1))[0].data, "good");
});

test("what JSON.stringify writes faithfully is written alike", () => {
  class Order {
    size = 1;
  }
  const shared = { a: 1 };
  const deep = range(0, 100).reduce((inner) => [inner], []);
  const others = [new Order(), Object.create(null), runInNewContext("({ a: {} })"), new URL("http://a/")];
  const value = { time: new Date(0), absent: undefined, 'k"\n': "é\ud800", none: null, twice: [shared, shared], deep, others };
  assert.equal(stringify(value), JSON.stringify(value));
});
