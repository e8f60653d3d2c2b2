// Inferlane's wire protocol (docs/protocol.md): framing, heartbeats, reconnecting and tensors.
import { randomUUID } from "node:crypto";
import { decode, encode } from "@msgpack/msgpack";
import { Dealer } from "zeromq";

const TAG = "IL1";
const WELCOME_MS = 3000;
const GIVE_UP_MS = 10_000;

export class Connection {
  #endpoint;
  #client = randomUUID();
  #socket;
  #sending = Promise.resolve();

  constructor(endpoint = "tcp://127.0.0.1:5570") {
    this.#endpoint = endpoint;
  }

  // A socket takes one send at a time. What a broken connection loses is sent again after the next welcome.
  send(header, frames = []) {
    const socket = this.#socket;
    const message = [TAG, encode(header), ...frames];
    this.#sending = this.#sending.then(() => socket.send(message)).catch(() => {});
  }

  // Yields each message as [header, frames]. A welcome starts every connection, also after a break.
  async *messages() {
    for (let heard = Date.now(); Date.now() - heard < GIVE_UP_MS; ) {
      const socket = (this.#socket = new Dealer({ linger: 0, receiveTimeout: WELCOME_MS }));
      socket.connect(this.#endpoint);
      this.send({ type: "hello", client: this.#client });
      let heartbeat;
      let broken = false;
      try {
        while (!broken) {
          const [tag, packed, ...frames] = await socket.receive();
          if (tag.toString() !== TAG) throw new Error(`${this.#endpoint} is not an Inferlane broker`);
          const header = decode(packed);
          heard = Date.now();
          broken = header.type === "reset";
          if (header.type === "welcome") {
            socket.receiveTimeout = Math.ceil(header.silence_ms);
            clearInterval(heartbeat);
            heartbeat = setInterval(() => this.send({ type: "heartbeat" }), header.heartbeat_ms);
          }
          yield [header, frames];
        }
      } catch (error) {
        if (error.code !== "EAGAIN") throw error;
        broken = true;
      } finally {
        clearInterval(heartbeat);
        if (!broken) {
          this.send({ type: "goodbye" });
          await this.#sending;
          socket.linger = 1000;
        }
        socket.close();
      }
    }
    throw new Error(`no broker answers at ${this.#endpoint}`);
  }
}

const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  float32: Float32Array, float64: Float64Array,
};

// The values of one package's tensor, flat. The copy aligns the bytes for a typed array.
function values(tensor, frame, index, count) {
  const kind = ARRAYS[tensor.dtype];
  if (!kind) throw new Error(`this example cannot read ${tensor.dtype} tensors`);
  const size = frame.length / count;
  const bytes = new Uint8Array(frame.subarray(index * size, (index + 1) * size));
  return Array.from(new kind(bytes.buffer), Number);
}

// Splits an `outcomes` message into its entries, each with one result for each of its requests.
export function* outcomes(header, frames) {
  for (const entry of header.outcomes) {
    const { seq, count = 1, tensors = [], error = null, epoch = "", end = false, state } = entry;
    const own = frames.splice(0, tensors.length);
    const results = Array.from({ length: count }, (_, index) => {
      const outputs = tensors.flatMap((t, i) => (t.role ? [] : [[t.name, values(t, own[i], index, count)]]));
      return { seq: seq + index, error, outputs: Object.fromEntries(outputs) };
    });
    yield { next: seq + count, epoch, end, state, results };
  }
}
