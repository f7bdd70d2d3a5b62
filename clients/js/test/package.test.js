import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { copyFileSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";

import { startBroker } from "./harness.js";

test("the packed client installs in an empty folder, and runs the example there", async (t) => {
  const [broker, cwd] = [await startBroker(t), mkdtempSync(join(tmpdir(), "millrace-"))];
  t.after(() => rmSync(cwd, { recursive: true }));
  const run = (program, ...words) => execFileSync(program, words, { cwd, encoding: "utf8", timeout: 60_000 });
  const packed = run("npm", "pack", "--silent", fileURLToPath(new URL("..", import.meta.url))).trim();
  run("npm", "install", "--silent", "--offline", "--prefix", ".", `./${packed}`);
  copyFileSync(new URL("../../../examples/price_feed.mjs", import.meta.url), join(cwd, "price_feed.mjs"));
  assert.equal(run("node", "--experimental-websocket", "price_feed.mjs", broker.url), "ACME 42\nlive\nACME 43\n");
});
