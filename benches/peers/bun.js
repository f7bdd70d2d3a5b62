// Bun (uWebSockets) as a peer: Millrace's publish and feed routes, with nothing stored or checked.
//
//     bun bun.js [PORT]

/** @typedef {{ topic: string }} Reader */

const ACCEPTED = '{"status":"accepted"}';
const TOPIC_QUERY = "?topic=";

/**
 * The load generator sends one parameter and escapes nothing, so Bun is spared a `new URL`.
 * @param {Request} request
 */
function topicOf({ url }) {
  const at = url.indexOf(TOPIC_QUERY);
  return at < 0 ? "" : url.slice(at + TOPIC_QUERY.length);
}

/** @param {string} reason */
function badRequest(reason) {
  return new Response(reason, { status: 400 });
}

/**
 * @param {Request} request
 * @param {Bun.Server<Reader>} server
 */
async function publish(request, server) {
  const topic = topicOf(request);
  if (!topic) return badRequest("no topic");
  // A string goes out as a text message, as Millrace's events do.
  server.publish(topic, await request.text());
  return new Response(ACCEPTED, { status: 202 });
}

/**
 * @param {Request} request
 * @param {Bun.Server<Reader>} server
 */
function feed(request, server) {
  const topic = topicOf(request);
  if (!topic) return badRequest("no topic");
  return server.upgrade(request, { data: { topic } }) ? undefined : badRequest("no upgrade");
}

/** @type {Bun.WebSocketHandler<Reader>} */
const websocket = {
  perMessageDeflate: false,
  idleTimeout: 0,
  open(reader) {
    reader.subscribe(reader.data.topic);
  },
  message() {},
};

const { url } = Bun.serve({
  hostname: "127.0.0.1",
  port: Number(Bun.argv[2] ?? 10105),
  development: false,
  // Without this a second server could share the port, and take half of the load unnoticed.
  reusePort: false,
  idleTimeout: 0,
  routes: { "/events/publish": { POST: publish }, "/feed": { GET: feed } },
  websocket,
});

console.error(`ready on ${url}`);
