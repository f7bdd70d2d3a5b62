// Tokens and rights, against the real broker with an access file.

import assert from "node:assert/strict";
import { createHmac } from "node:crypto";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";

import { becomes, connect, draft, follow, startBroker, startProxy } from "./harness.js";

const SECRET = "a secret that is at least 32 bytes long";
const DESK_TOKEN = "desk+token/with=signs&more";

const allow = (user, topic, subject) => `
[[rule]]
user = "${user}"
topic = "${topic}"
${subject ? `subject = "${subject}"` : ""}
actions = ["publish", "subscribe"]
effect = "allow"
`;

const accessFile = (rules) => `
[[user]]
name = "desk"
token = "${DESK_TOKEN}"

[[user]]
name = "source"
token = "source-token"

[jwt]
secret = "${SECRET}"
${[allow("source", ">"), ...rules].join("")}`;

function jwt(lifeSeconds, topics = ["fx"]) {
  const encode = (part) => Buffer.from(JSON.stringify(part)).toString("base64url");
  const claims = { sub: "trader", exp: Math.ceil(Date.now() / 1000) + lifeSeconds, permissions: { all: topics } };
  const signed = `${encode({ alg: "HS256", typ: "JWT" })}.${encode(claims)}`;
  return `${signed}.${createHmac("sha256", SECRET).update(signed).digest("base64url")}`;
}

async function startGuarded(t, ...rules) {
  const folder = await mkdtemp(join(tmpdir(), "millrace-access-"));
  t.after(() => rm(folder, { recursive: true }));
  const file = join(folder, "access.toml");
  await writeFile(file, accessFile(rules));
  const broker = await startBroker(t, `millrace.access.file=${file}`);
  const source = connect(t, broker.url, { token: "source-token" });
  return {
    broker,
    publish: (topic, data, subject) => source.publish(topic, draft(data, { subject })),
    async reload(...rules) {
      await writeFile(file, accessFile(rules));
      broker.signal("SIGHUP");
    },
  };
}

/** A client whose `history` has each connect, disconnect and error. */
function observed(t, url, options) {
  const history = [];
  const client = connect(t, url, {
    onConnect: () => history.push("up"),
    onDisconnect: () => history.push("down"),
    onError: ({ code }) => history.push(code),
    ...options,
  });
  return { client, history };
}

test("a token opens what its user may use, and is kept out of onConnect", async (t) => {
  const { broker } = await startGuarded(t, allow("desk", "fx"));
  const urls = [];
  const client = connect(t, broker.url, { token: DESK_TOKEN, onConnect: (url) => urls.push(url) });
  assert.equal((await client.publish("fx", draft(1))).offset, 1);
  await assert.rejects(client.publish("orders", draft(1)), { code: "forbidden" });
  await follow(client, { topic: "orders" }).shows(["forbidden"]);
  assert.deepEqual(urls, [`ws://127.0.0.1:${broker.port}/ws`]);
});

test("a refused token is retried until auth gives a good one", async (t) => {
  const { broker } = await startGuarded(t, allow("desk", "fx"));
  let asked = 0;
  const { client, history } = observed(t, broker.url, { token: () => (asked++, jwt(-3600)) });
  await becomes(() => asked >= 3, true);
  assert.deepEqual(history, []);
  await client.auth(DESK_TOKEN);
  assert.equal((await client.publish("fx", draft(1))).offset, 1);
});

test("auth swaps rights in place and for later connections, unless it is refused", async (t) => {
  const proxy = await startProxy(t, (await startGuarded(t)).broker);
  const { client, history } = observed(t, proxy.url, { token: jwt(3600) });
  await assert.rejects(client.publish("orders", draft(1)), { code: "forbidden" });
  await client.auth(jwt(3600, ["orders"]));
  await assert.rejects(client.auth("nonsense"), { code: "unauthorized" });
  assert.equal((await client.publish("orders", draft(1))).offset, 1);
  proxy.renew();
  await becomes(() => history, ["up", "down", "up"]);
  assert.equal((await client.publish("orders", draft(2))).offset, 2);
});

test("a JWT that is about to end is renewed on the same connection, also from a cache that lags", async (t) => {
  const { broker, publish } = await startGuarded(t);
  const first = `${jwt(45)}\n`;
  const tokens = [first, first, jwt(3600, ["fx", "orders"])];
  const { client, history } = observed(t, broker.url, { token: async () => tokens.shift() });
  // Only the last token allows this.
  await becomes(async () => (await client.publish("orders", draft(1))).offset, 1);
  const { reaches, shows } = follow(client, { topic: "fx" });
  await reaches("live");
  await publish("fx", 1);
  await shows(["live", 1]);
  assert.deepEqual(history, ["up"]);
});

test("when a JWT ends, the client comes back with a fresh one and misses nothing", async (t) => {
  const { broker, publish } = await startGuarded(t);
  let token = jwt(3);
  const { client, history } = observed(t, broker.url, { token: () => token });
  const { reaches, shows } = follow(client, { topic: "fx" });
  await reaches("live");
  await reaches("stale");
  await publish("fx", "missed");
  token = jwt(3600);
  await shows(["live", "stale", "missed", "live"]);
  assert.deepEqual(history, ["up", "down", "unauthorized", "up"]);
});

test("a feed starts over when its rights change, and ends for good when they go", async (t) => {
  const { broker, publish, reload } = await startGuarded(t, allow("desk", "fx"));
  const proxy = await startProxy(t, broker);
  await publish("fx", "euro", "EUR/USD");
  await publish("fx", "pound", "GBP/USD");
  const { client, history } = observed(t, proxy.url, { token: DESK_TOKEN });
  const { feed, log, reaches, shows } = follow(client, { topic: "fx", onResync: (reason) => log.push(reason) });
  await reaches("live");

  await reload(allow("desk", "fx", "EUR/>"));
  await shows(["live", "rights_changed", "euro", "live"]);
  await reload(allow("desk", "orders"));
  await reaches("closed");

  proxy.renew();
  await becomes(() => history, ["up", "down", "up"]);
  await client.publish("orders", draft(1));
  assert.deepEqual([feed.state, ...log.slice(4)], ["closed", "forbidden"]);
});
