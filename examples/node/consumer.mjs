// node consumer.mjs STREAM [ENDPOINT]
// Prints a stream's results, one JSON object a line, until the stream ends.
import { Connection, outcomes } from "./connection.mjs";

const [name, endpoint] = process.argv.slice(2);
const connection = new Connection(endpoint);
let position = {};

dialogue: for await (const [header, frames] of connection.messages()) {
  switch (header.type) {
    case "welcome":
      connection.send({ type: "subscribe", stream: 0, name, ...position });
      connection.send({ type: "allow", stream: 0, count: 1024, bytes: 32 << 20 });
      break;
    case "subscribed":
      if (header.epoch && !header.ended) position = { epoch: header.epoch, seq: header.seq ?? 0 };
      console.error(`subscribed to ${name}`);
      break;
    case "refused":
      throw new Error(`${header.error.code}: ${header.error.message}`);
    case "outcomes": {
      const payload = [...frames, ...header.outcomes.flatMap((outcome) => outcome.meta ?? [])];
      const bytes = payload.reduce((sum, part) => sum + (part?.length ?? 0), 0);
      let count = 0;
      for (const { next, epoch, end, results } of outcomes(header, frames)) {
        const first = next - results.length;
        if (epoch === position.epoch && first > position.seq) console.error(`missed ${first - position.seq}`);
        for (const result of results) console.log(JSON.stringify(result));
        if (end) break dialogue;
        position = { epoch, seq: next };
        count += Math.max(results.length, 1);
      }
      connection.send({ type: "allow", stream: 0, count, bytes });
    }
  }
}
