// The TypeScript SDK's client. It reads one [method, ...arguments] a line, and prints what came of each.
import { createInterface } from "node:readline";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, mode] = process.argv.slice(2);
const capabilities = { elicitation: { form: {} }, sampling: {}, roots: {} };
const client = new Client({ name: "test", version: "1" }, { capabilities, versionNegotiation: { mode } });
client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { name: "Ada" } }));
client.setRequestHandler("roots/list", () => ({ roots: [{ uri: process.env.ROOT, name: "the client's root" }] }));
client.setRequestHandler("sampling/createMessage", () => ({
  role: "assistant",
  model: "scripted",
  content: { type: "text", text: "A scripted reply." },
}));

const headers = { Authorization: `Bearer ${process.env.TOOLCRIB_KEY}` };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } }));
for await (const line of createInterface({ input: process.stdin })) {
  const [method, params] = JSON.parse(line);
  const progress = [];
  try {
    const result = await client[method](params ?? undefined, { onprogress: (step) => progress.push(step) });
    console.log(JSON.stringify({ result, progress }));
  } catch (error) {
    console.log(JSON.stringify({ error: String(error) }));
  }
}
await client.close();
