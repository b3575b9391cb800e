// The order desk as a plain loop on the `openai` package, with streamed replies.
// node with_openai.mjs PROMPT CUSTOMER ORDER ACTION
import OpenAI from "openai";

const [prompt, customer, order, action] = process.argv.slice(2);
const changed = new Map();

const handlers = {
  find_order: (given) => (given.customer === customer ? order : "Error: no such customer"),
  change_order: (given) => {
    if (String(given.number) !== order) return "Error: no such order";
    changed.set(order, given.action);
    return "Done.";
  },
};

const tool = (name, description, properties) => ({
  type: "function",
  function: { name, description, parameters: { type: "object", properties, required: Object.keys(properties) } },
});
const tools = [
  tool("find_order", "Get a customer's order number.", { customer: { type: "string" } }),
  tool("change_order", "Act on an order.", {
    number: { type: "integer" },
    action: { type: "string", enum: ["cancel", "ship", "refund"] },
  }),
];

const client = new OpenAI();
const messages = [
  { role: "system", content: "You run an order desk." },
  { role: "user", content: prompt },
];
while (messages.at(-1).role !== "assistant" && !changed.size) {
  const message = await client.chat.completions.stream({ model: "gpt-4.1", messages, tools }).finalMessage();
  messages.push(message);
  for (const { id, function: call } of message.tool_calls ?? []) {
    const known = Object.hasOwn(handlers, call.name);
    const content = known ? handlers[call.name](JSON.parse(call.arguments)) : "Error: no such tool";
    messages.push({ role: "tool", tool_call_id: id, content });
  }
}
console.log(JSON.stringify({ answer: messages.at(-1).content, score: changed.get(order) === action }));
