// Orders of events that a real broker cannot be made to show on demand, on a scripted socket and clock.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate as settle } from "node:timers/promises";

import { connect, draft, follow, range } from "./harness.js";

function scripted(t, servers = "http://a", options = {}) {
  t.mock.timers.enable({ apis: ["setTimeout", "Date"] });
  const sockets = [];
  class Socket extends EventTarget {
    sent = [];
    constructor(url) {
      super();
      sockets.push(Object.assign(this, { url }));
    }
    send(text) {
      this.sent.push(JSON.parse(text));
    }
    close() {}
  }
  const emit = (type, fields) => sockets.at(-1).dispatchEvent(Object.assign(new Event(type), fields));
  const say = (op, fields) => emit("message", { data: JSON.stringify({ op, feed: 1, ...fields }) });
  return {
    client: connect(t, servers, { WebSocket: Socket, ...options }),
    sockets,
    emit,
    say,
    events: (...numbers) =>
      numbers.forEach((n) => say("event", { topic: "fx/a", cursor: `c${n}`, event: draft(n) })),
    /** Returns the first request on the new connection. */
    reconnect() {
      emit("close");
      t.mock.timers.tick(100);
      emit("open");
      return sockets.at(-1).sent[0];
    },
  };
}

test("a position in the middle of a recovery does not let repeats through", (t) => {
  const { client, emit, say, events, reconnect } = scripted(t);
  const { log } = follow(client, { topic: "fx/*" });
  emit("open");
  say("live", { cursor: "p0" });
  events(1, 2, 3);
  say("heartbeat", { cursor: "unusable" });
  assert.equal(reconnect().after, "p0");
  events(1);
  say("position", { cursor: "p1" });
  events(2);
  assert.equal(reconnect().after, "p1");
  events(2, 3, 4);
  say("live", { cursor: "p4" });
  assert.deepEqual(log, ["live", 1, 2, 3, "stale", "stale", 4, "live"]);
});

test("a pattern's snapshot that is cut short starts over, with a resync", (t) => {
  const { client, emit, say, events, reconnect } = scripted(t);
  const { log } = follow(client, { topic: "fx/*", snapshot: true });
  emit("open");
  events(1, 2);
  const { after, snapshot } = reconnect();
  assert.deepEqual([after, snapshot], [undefined, true]);
  events(2);
  say("live", { cursor: "p2" });
  assert.deepEqual(log, [1, 2, "stale", "resync", 2, "live"]);
});

test("after a resync the old cursor is never used, and repeats are wanted", (t) => {
  const { client, emit, say, events, reconnect } = scripted(t);
  const { log } = follow(client, { topic: "fx/*", after: "p0" });
  emit("open");
  events(1);
  reconnect();
  say("resync", { reason: "retention" });
  const { after, snapshot } = reconnect();
  assert.deepEqual([after, snapshot], [undefined, true]);
  events(1);
  assert.deepEqual(log, [1, "stale", "resync", "stale", 1]);
});

test("every reason for a resync starts the feed over", (t) => {
  const { client, emit, say, events, reconnect } = scripted(t);
  const reasons = [];
  const { feed } = follow(client, { topic: "fx", partial: true, onResync: (reason) => reasons.push(reason) });
  emit("open");
  for (const reason of ["topic_deleted", "subject_expired", "one_yet_to_come"]) {
    events(1);
    say("live", { cursor: "c1" });
    say("resync", { reason });
    assert.deepEqual([reasons.at(-1), feed.state, feed.cursor], [reason, "syncing", undefined]);
    assert.deepEqual(reconnect(), { op: "feed", id: 1, topic: "fx", snapshot: true, partial: true, heartbeat: 5000 });
  }
});

test("an incomplete snapshot after a resync ends the feed, which is not opened again", (t) => {
  const { client, emit, say, reconnect } = scripted(t);
  const { log } = follow(client, { topic: "fx", after: "c0" });
  emit("open");
  say("resync", { reason: "retention" });
  say("error", { code: "snapshot_incomplete" });
  assert.equal(reconnect(), undefined);
  assert.deepEqual(log, ["resync", "snapshot_incomplete"]);
});

test("a misspelt option is an error, and nothing is sent", async (t) => {
  const { client, sockets, emit } = scripted(t, "http://a", { onDelivery() {} });
  const orders = { clientId: "c", topic: "orders", mode: "MULTICAST" };
  emit("open");
  for (const [call, message] of [
    [() => connect(t, "http://a", { tokn: "t" }), /Client has no option tokn; it has token/],
    [() => follow(client, { topic: "fx", symbols: ["EUR"] }), /feed has no option symbols/],
    [() => follow(client, { topic: "fx", onresync() {} }), /no option onresync/],
    [() => follow(client, { topic: "fx", interval: NaN }), /interval is NaN/],
    [() => client.feed({ topic: "fx" }), /needs the option onEvent/],
    [() => client.subscribe({ ...orders, fliter: "a" }), /no option fliter/],
    [() => client.unsubscribe({ clientId: "c", topics: "orders" }), /no option topics/],
    [() => client.unsubscribe({ clientId: "c" }), /needs the option topic/],
    [() => client.nack("d", { delay: 5 }), /no option delay;/],
    [() => client.nack("d", 5000), /must be an object/],
    [() => client.extend("d", { timeout: 5 }), /no option timeout;/],
  ]) {
    await assert.rejects(async () => call(), { name: "TypeError", message });
  }
  assert.deepEqual(sockets.map(({ sent }) => sent), [[]]);
});

test("a draining server is left for the next, and its late messages are ignored", (t) => {
  const { client, sockets, emit, say, events } = scripted(t, ["http://a", "wss://b/mq/?k=v"]);
  const { log } = follow(client, { topic: "fx" });
  emit("open");
  say("error", { code: "draining" });
  events(1);
  t.mock.timers.tick(100);
  assert.deepEqual(sockets.map(({ url }) => url), ["ws://a/ws", "wss://b/mq/ws?k=v"]);
  assert.deepEqual(log, ["stale"]);
});

test("the wait is a random part of a ceiling that doubles, until a server speaks", (t) => {
  t.mock.method(Math, "random", () => 0.5);
  const { sockets, emit, say } = scripted(t, "http://a", { backoffMin: 100, backoffMax: 500 });
  const wait = () => {
    const before = sockets.length;
    emit("close");
    return range(1, 1000).find(() => (t.mock.timers.tick(1), sockets.length > before));
  };
  assert.deepEqual(range(0, 5).map(wait), [50, 100, 200, 250, 250]);
  emit("open");
  say("ok");
  assert.equal(wait(), 50);
});

test("three missed heartbeats make a feed stale, and two do not", (t) => {
  const { client, emit, say } = scripted(t, "http://a", { heartbeat: 1000 });
  const { feed } = follow(client, { topic: "fx" });
  const pass = (beats) => range(0, beats).forEach(() => t.mock.timers.tick(1000));
  emit("open");
  say("live", { cursor: "c0" });
  pass(3);
  say("heartbeat");
  pass(3);
  assert.equal(feed.state, "live");
  pass(1);
  assert.equal(feed.state, "stale");
});

test("waiting requests are bounded, and closing rejects them and stops for good", async (t) => {
  const { client, sockets, emit } = scripted(t);
  const waiting = Promise.allSettled(range(0, 10_000).map((n) => client.publish("fx", draft(n))));
  await assert.rejects(client.publish("fx", draft(0)), { code: "queue_full" });
  emit("close");
  client.close();
  assert.ok((await waiting).every(({ reason }) => reason.code === "closed"));
  t.mock.timers.tick(60_000);
  assert.equal(sockets.length, 1);
});

test("a token function that fails or hangs is asked again, and a late answer opens nothing", async (t) => {
  let answerLate;
  const answers = [() => Promise.reject(new Error("no")), () => new Promise((resolve) => (answerLate = resolve)), () => "a&b"];
  const errors = [];
  const options = { token: () => answers.shift()(), heartbeat: 1000, onError: ({ code }) => errors.push(code) };
  const { sockets } = scripted(t, "http://a", options);
  for (const wait of [100, 1000, 1000, 1000, 1000, 100]) {
    await settle();
    t.mock.timers.tick(wait);
  }
  answerLate("late");
  await settle();
  assert.deepEqual(sockets.map(({ url }) => url), ["ws://a/ws?access_token=a%26b"]);
  assert.deepEqual(errors, ["token_failed"]);
});

test("a client that is closed while it waits for a token never connects", async (t) => {
  const { client, sockets } = scripted(t, "http://a", { token: async () => "a" });
  client.close();
  await settle();
  assert.equal(sockets.length, 0);
});

test("renewals are spaced out, and one that is refused is made again", async (t) => {
  let issued = 0;
  const errors = [];
  const options = { token: () => `t${issued++}`, heartbeat: 60_000, onError: ({ code }) => errors.push(code) };
  const { sockets, emit, say } = scripted(t, "http://a", options);
  const answer = (op, fields) => say(op, { feed: undefined, id: sockets[0].sent.at(-1).id, ...fields });
  const sentAfter = async (wait) => {
    await settle();
    t.mock.timers.tick(wait);
    await settle();
    return sockets[0].sent.map(({ op, token }) => `${op} ${token}`);
  };
  await settle();
  emit("open");
  say("expiring");
  assert.deepEqual(await sentAfter(1), ["auth t1"]);
  answer("ok");
  say("expiring");
  assert.deepEqual(await sentAfter(4000), ["auth t1"]);
  assert.deepEqual(await sentAfter(1000), ["auth t1", "auth t2"]);
  answer("error", { code: "unauthorized" });
  assert.deepEqual(await sentAfter(5000), ["auth t1", "auth t2", "auth t3"]);
  assert.deepEqual(errors, ["unauthorized"]);
});

test("a close with 4401 is reported, and each new try waits longer and has a fresh token", async (t) => {
  t.mock.method(Math, "random", () => 0.5);
  let issued = 0;
  const errors = [];
  const options = { token: () => `t${issued++}`, backoffMin: 100, backoffMax: 1000, onError: ({ code }) => errors.push(code) };
  const { sockets, emit } = scripted(t, "http://a", options);
  for (const wait of [50, 100, 200]) {
    await settle();
    emit("open");
    emit("close", { code: 4401 });
    t.mock.timers.tick(wait - 1);
    assert.equal(issued, sockets.length);
    t.mock.timers.tick(1);
  }
  await settle();
  assert.deepEqual(sockets.map(({ url }) => url.split("=")[1]), ["t0", "t1", "t2", "t3"]);
  assert.deepEqual(errors, ["unauthorized", "unauthorized", "unauthorized"]);
});
