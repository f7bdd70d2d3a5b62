// The price board and a bare EventSource, in headless Chromium.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { fileURLToPath } from "node:url";

import { becomes, draft, eventually, launchChromium, range, startBroker, startTicker } from "./harness.js";

let browser;

before(async () => (browser = await launchChromium()));
after(() => browser?.close());

async function openBoard(t) {
  const policy = fileURLToPath(new URL("../../../examples/price-board/policy.toml", import.meta.url));
  const broker = await startBroker(t, "millrace.examples=true", `millrace.policy.file=${policy}`);
  const page = await browser.newPage();
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  t.after(() => page.close().then(() => assert.deepEqual(errors, [])));
  await page.goto(`${broker.url}/examples/price-board/`);
  const says = (state) => becomes(() => page.textContent("#state"), state);
  const prices = () =>
    page.$$eval("#board li", (tiles) => {
      const text = (tile, selector) => tile.querySelector(selector).textContent;
      const price = (tile) => Number(text(tile, ".price").replaceAll(",", ""));
      return Object.fromEntries(tiles.map((tile) => [text(tile, ".symbol"), price(tile)]));
    });
  await says("Live");
  return { broker, page, says, prices };
}

/** Restarts the broker where the page cannot find it for as long as `work` takes. */
async function whileAway(broker, work) {
  const { port } = broker;
  await broker.kill();
  await broker.start(0);
  const result = await work();
  await broker.kill();
  await broker.start(port);
  return result;
}

test("bytes and wide numbers are unchanged in a browser", async (t) => {
  const { page } = await openBoard(t);
  const arrived = await page.evaluate(async () => {
    const { Client, Decimal, stringify } = await import("/clients/js/millrace.js");
    const client = new Client(location.origin);
    const price = new Decimal("41.500000000000000000001");
    const publish = (topic, subject, data) => client.publish(topic, { source: "/page", type: "test", subject, data });
    await publish("values", "a", new Uint8Array([0, 128, 255]));
    await publish("values", "b", [2n ** 64n - 1n, price]);
    await publish("prices", "ACME", { price });
    const all = [];
    await new Promise((onLive) => client.feed({ topic: "values", snapshot: true, onEvent: ({ data }) => all.push(data), onLive }));
    return [all[0].constructor.name, [...all[0]], stringify(all[1])];
  });
  assert.deepEqual(arrived, ["Uint8Array", [0, 128, 255], "[18446744073709551615,41.500000000000000000001]"]);
  await becomes(() => page.textContent(".price"), "41.500000000000000000001");
});

test("the board fills, outlives a kill, and ends on the right prices", async (t) => {
  const { broker, page, says, prices } = await openBoard(t);
  const ticker = startTicker(t, broker.url, "--instruments", "500");
  await becomes(async () => Object.keys(await prices()).length, 500);

  await broker.kill();
  await says("Stale");
  assert.match(await page.innerText("#warning"), /not current/);
  await broker.start();
  await says("Live");
  assert.ok(await page.isHidden("#warning"));
  await eventually(() => assert.match(ticker.stderr, /trying again[^]*publishing/));
  const resumed = await prices();
  await eventually(async () => assert.notDeepEqual(await prices(), resumed));
  await ticker.kill();

  const closing = await whileAway(broker, async () => {
    await says("Stale");
    const last = startTicker(t, broker.url, "--instruments", "500", "--duration", "1s");
    assert.deepEqual(await last.ended, [0, null], last.stderr);
    return JSON.parse(last.stdout);
  });
  await says("Live");
  assert.deepEqual(await prices(), closing);
});

test("the board shows names as text, and forgets what is deleted or lost", async (t) => {
  const { broker, page, says, prices } = await openBoard(t);
  const markup = "<img src=x>";
  await broker.publish("prices", ...[markup, "GONE"].map((subject) => draft({ price: 1 }, { subject })));
  await becomes(prices, { [markup]: 1, GONE: 1 });
  assert.equal(await page.locator("img").count(), 0);
  await broker.publish("prices", draft(null, { subject: "GONE", emdelete: true }));
  await becomes(prices, { [markup]: 1 });

  await broker.kill();
  await says("Stale");
  await broker.wipe();
  await broker.start();
  await broker.publish("prices", draft({ price: 2 }, { subject: "NEW" }));
  await becomes(prices, { NEW: 2 });
});

test("the board has a watch list and an order book, and turns grey when the ticker dies", async (t) => {
  const { broker, page, prices } = await openBoard(t);
  const symbols = async () => Object.keys(await prices());
  const ticker = startTicker(t, broker.url);
  await becomes(async () => (await symbols()).length, 48);
  const [a, b] = (await symbols()).slice(5);
  for (const [symbol, shown] of [[b, [b]], [a, [a, b]]]) {
    await page.fill("#watch input", symbol);
    await page.keyboard.press("Enter");
    await becomes(symbols, shown);
  }
  await page.click(`#watched button:text("${b}")`);
  await becomes(symbols, [a]);
  await page.reload();
  await becomes(symbols, [a]);

  const books = new Set();
  await eventually(async () => {
    const levels = await page.$$eval("#book td:first-child", (cells) => cells.map((cell) => cell.textContent));
    assert.ok(books.add(levels.length === 0 ? "" : String(levels)).size > 5);
  });
  for (const levels of [...books].filter(Boolean).map((book) => book.split(","))) {
    assert.equal(levels.length, 16);
    assert.ok(levels.every((price, index) => /\.\d\d$/.test(price) && !(Number(price) >= Number(levels[index - 1]))), String(levels));
  }

  const grey = () => page.locator("main [data-stale]").count();
  assert.equal(await grey(), 0);
  await ticker.kill();
  await becomes(grey, 2);
  await page.reload();
  await becomes(grey, 2);
  startTicker(t, broker.url);
  await becomes(grey, 0);
});

test("a bare EventSource resumes by itself with no gap", async (t) => {
  const { broker, page } = await openBoard(t);
  const publish = (from, to) => broker.publish("fx", ...range(from, to).map((n) => draft(n)));
  const shows = (expected) => becomes(() => page.evaluate(() => window.log), expected);
  await page.evaluate(() => {
    window.log = [];
    const source = new EventSource("/feed?topic=fx");
    source.onmessage = ({ data }) => window.log.push(JSON.parse(data).data);
    for (const name of ["live", "resync"]) source.addEventListener(name, () => window.log.push(name));
  });
  await shows(["live"]);
  await publish(0, 10);
  await shows(["live", ...range(0, 10)]);
  await whileAway(broker, () => publish(10, 200));
  await shows(["live", ...range(0, 200), "live"]);
  await publish(200, 210);
  await shows(["live", ...range(0, 200), "live", ...range(200, 210)]);
});
