// Real brokers and tickers, and a link that can be broken. All end with the test that made them.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdtemp, rm } from "node:fs/promises";
import net from "node:net";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import { Client } from "../millrace.js";

const DEADLINE_MS = 60_000;
const built = (name) => fileURLToPath(new URL(`../../../target/debug/${name}`, import.meta.url));
const MILLRACE = process.env.MILLRACE ?? built("millrace");
const MILLRACE_LOAD = process.env.MILLRACE_LOAD ?? built("millrace-load");

/** Waits until `check` stops throwing. */
export async function eventually(check) {
  const deadline = Date.now() + DEADLINE_MS;
  for (;;) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
    await sleep(20);
  }
}

export const becomes = (read, expected) =>
  eventually(async () => assert.deepEqual(await read(), expected));

export const range = (from, to) => Array.from({ length: to - from }, (_, index) => from + index);

export const draft = (data, more) => ({ source: "/test", type: "test", data, ...more });

function launch(t, program, args) {
  const child = spawn(program, args, { stdio: ["ignore", "pipe", "pipe"] });
  const running = { stdout: "", stderr: "", ended: once(child, "close") };
  child.stdout.on("data", (text) => (running.stdout += text));
  child.stderr.on("data", (text) => (running.stderr += text));
  running.signal = (name) => child.kill(name);
  running.kill = () => (child.kill("SIGKILL"), running.ended);
  t.after(running.kill);
  return running;
}

export const startTicker = (t, url, ...args) => launch(t, MILLRACE_LOAD, ["ticker", "--url", url, ...args]);

export async function startBroker(t, ...settings) {
  const home = await mkdtemp(join(tmpdir(), "millrace-"));
  let running;
  const broker = {
    port: 0,
    kill: () => running.kill(),
    signal: (name) => running.signal(name),
    wipe: () => rm(home, { recursive: true, force: true }),

    /** Restarts on the same directory and, by default, the same traffic port. */
    async start(port = broker.port, adminPort = 0) {
      const usual = [`eventmesh.http.port=${port}`, `eventmesh.admin.port=${adminPort}`, "millrace.shards=2"];
      const all = [...usual, `millrace.data.dir=${home}`, ...settings];
      running = launch(t, MILLRACE, all.map((setting) => `-D${setting}`));
      await Promise.race([eventually(() => assert.match(running.stderr, / ready\b/)), running.ended]);
      assert.match(running.stderr, / ready\b/);
      broker.port = Number(/listener=traffic address=\S+:(\d+)/.exec(running.stderr)[1]);
      broker.url = `http://127.0.0.1:${broker.port}`;
      broker.adminPort = Number(/listener=admin address=\S+:(\d+)/.exec(running.stderr)[1]);
    },

    /** Publishes over HTTP, so that it does not depend on the client under test. */
    async publish(topic, ...inputs) {
      const events = inputs.map((each) => ({ specversion: "1.0", id: crypto.randomUUID(), ...each }));
      const response = await fetch(`${broker.url}/events/publish-batch?topic=${topic}`, {
        method: "POST",
        headers: { connection: "close" },
        body: JSON.stringify(events),
      });
      assert.equal(response.status, 202, await response.text());
    },
  };
  t.after(() => broker.kill().then(broker.wipe));
  await broker.start();
  return broker;
}

/** CHROMIUM in the environment names a browser that is not on PATH. */
export async function launchChromium() {
  // Imported here, so that tests without a browser do not wait for it to load.
  const { chromium } = await import("playwright-core");
  const onPath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
  const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
  assert.ok(executablePath, "install chromium, or set CHROMIUM");
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

/** A proxy between clients and a broker. */
export async function startProxy(t, broker) {
  const sockets = new Set();
  let isPassing = true;
  const server = net.createServer((client) => {
    const upstream = net.connect(broker.port, "127.0.0.1");
    for (const [from, to] of [[client, upstream], [upstream, client]]) {
      sockets.add(from);
      from.on("data", (bytes) => isPassing && to.write(bytes));
      from.on("error", () => to.destroy()).on("close", () => to.destroy());
    }
  });
  const cut = () => sockets.forEach((socket) => socket.destroy());
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => (server.close(), cut()));
  return {
    url: `http://127.0.0.1:${server.address().port}`,
    /** Connections stay open, and carry nothing. */
    silence: () => (isPassing = false),
    /** Closes the existing connections, and accepts new ones. */
    renew: () => (cut(), (isPassing = true)),
  };
}

export function connect(t, servers, options) {
  const client = new Client(servers, { backoffMin: 10, backoffMax: 100, ...options });
  t.after(() => client.close());
  return client;
}

/** Opens a feed whose `log` has each event's data, and the name of each notice. */
export function follow(client, options) {
  const log = [];
  const feed = client.feed({
    onEvent: (event) => log.push(event.data),
    onLive: () => log.push("live"),
    onStale: () => log.push("stale"),
    onResync: () => log.push("resync"),
    onError: (error) => log.push(error.code),
    ...options,
  });
  const reaches = (state) => becomes(() => feed.state, state);
  return { feed, log, reaches, shows: (expected) => becomes(() => log, expected) };
}
