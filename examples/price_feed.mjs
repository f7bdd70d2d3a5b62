// Opens on the current prices, and follows a change. With the client of clients/js installed:
//
//     node --experimental-websocket price_feed.mjs [URL]

import { Client } from "millrace";

const client = new Client(process.argv[2] ?? "http://localhost:10105");

/** @type {(subject: string, price: number) => Promise<unknown>} */
const quote = (subject, price) => client.publish("quotes", { source: "/desk", type: "quote", subject, data: price });

await quote("ACME", 41);
await quote("ACME", 42);

client.feed({
  topic: "quotes",
  snapshot: true,
  onEvent: ({ subject, data }) => console.log(subject, data),
  onLive: async () => {
    console.log("live");
    await quote("ACME", 43);
    client.close();
  },
});
