// node producer.mjs MODEL STREAM [ENDPOINT] < inputs.jsonl
// Each line is one request for a model with one float32 input: a nested array, batch axis included.
import { randomUUID } from "node:crypto";
import { text } from "node:stream/consumers";
import { Connection, outcomes } from "./connection.mjs";

const WINDOW = 64;
const [model, name, endpoint] = process.argv.slice(2);
const inputs = (await text(process.stdin)).split("\n").filter((line) => line.trim());
const connection = new Connection(endpoint);
const epoch = randomUUID();
let answered = 0;
let next = 0;
let paused = false;
// For a model with state: that state after the last outcome, from which any broker can go on.
let state = new Uint8Array();

const shapeOf = (value) => (Array.isArray(value) ? [value.length, ...shapeOf(value[0])] : []);

function sendMore() {
  for (; !paused && next <= inputs.length && next - answered < WINDOW; next++) {
    if (next === inputs.length) {
      connection.send({ type: "requests", runs: [{ stream: 0, seq: next, count: 0, end: true }] });
    } else {
      const input = JSON.parse(inputs[next]);
      const tensors = [{ name: "", dtype: "float32", shape: shapeOf(input) }];
      const frame = Buffer.from(Float32Array.from([input].flat(Infinity)).buffer);
      connection.send({ type: "requests", runs: [{ stream: 0, seq: next, tensors }] }, [frame]);
    }
  }
}

dialogue: for await (const [header, frames] of connection.messages()) {
  switch (header.type) {
    case "welcome": {
      [next, paused] = [answered, false];
      const opening = { type: "open", stream: 0, model, name, epoch, seq: next, served_before: next > 0 };
      const parts = state.length ? [state] : [];
      connection.send({ ...opening, keeps_state: true, has_state: parts.length > 0 }, parts);
      break;
    }
    case "pause":
      [next, paused] = [header.seq, true];
      break;
    case "resume":
      paused = false;
      connection.send(header);
      break;
    case "refused":
      throw new Error(`${header.error.code}: ${header.error.message}`);
    case "outcomes":
      for (const outcome of outcomes(header, frames)) {
        for (const result of outcome.results) console.log(JSON.stringify(result));
        answered = outcome.next;
        state = outcome.state ?? state;
        if (outcome.end) break dialogue;
      }
  }
  sendMore();
}
