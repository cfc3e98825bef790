// Drives any bundle with onnxruntime-web. See docs/bundle-format.md.
import { InferenceSession, Tensor } from "onnxruntime-web";
import { decodeState, encodeState, text, utf8 } from "./files.js";

const GRAPHS = ["frozen", "embed", "score", "add", "forget", "start", "step", "settle"];

const int64 = (values) => new Tensor("int64", BigInt64Array.from(values, BigInt));
const scalar = (pool, name) => Number(pool.get(`arctune.${name}`).data[0]);
const slotsOf = (pool) => text(pool.get("arctune.classes").data).split("\0").slice(0, -1);

/** A function that runs the jobs given to it one after another. */
function queue() {
  let last = Promise.resolve();
  return (job) => (last = last.then(job, job));
}

function countRows(inputs) {
  const counts = new Set(Object.values(inputs).map((tensor) => tensor.dims[0]));
  if (counts.size !== 1) throw new Error("Give inputs that have one number of rows.");
  return [...counts][0];
}

function slotFor(slots, name) {
  if (typeof name !== "string" || !name || name.includes("\0") || !name.isWellFormed()) {
    throw new Error("A class needs a name, in Unicode and with no zero character.");
  }
  const slot = slots.indexOf(slots.includes(name) ? name : "");
  if (slot < 0) {
    throw new Error(`There is no room for '${name}'. Remove a class, or bundle with more --room.`);
  }
  slots[slot] = name;
  return slot;
}

/** `inputs` are the model's tensors by name. A call that fails or is cancelled changes nothing. */
export class Learner {
  #id;
  #rows;
  #state;
  #sessions = {};
  #runs = queue();
  #changes = queue();

  /** `bundle` is from `readBundle`, and `saved` from an earlier `save`. */
  static async open(bundle, saved = bundle.files.get("first.state")) {
    const learner = new Learner();
    learner.#id = bundle.id;
    learner.#rows = bundle.rows;
    learner.#state = decodeState(saved, bundle.id);
    for (const name of GRAPHS) {
      learner.#sessions[name] = await InferenceSession.create(bundle.files.get(`${name}.onnx`));
    }
    return learner;
  }

  get classes() {
    return slotsOf(this.#state).filter(Boolean);
  }

  get examples() {
    return this.#state.get("arctune.examples.labels").dims[0] - 1;
  }

  /** The bytes of a state's file. */
  save() {
    return encodeState(this.#state, this.#id);
  }

  /** For each row: its best `classes`, their `scores`, and whether the first is `accepted`. */
  async predict(inputs, top = 1) {
    if (!(top >= 1)) throw new Error(`top must be at least 1, not ${top}.`);
    const pool = new Map(this.#state).set("arctune.top", int64([top]));
    const [slots, found] = [slotsOf(pool), []];
    await this.#embed(pool, inputs, async () => {
      await this.#run(pool, "score");
      const [best, scores] = [pool.get("arctune.best"), pool.get("arctune.scores")];
      pool.get("arctune.accepted").data.forEach((accepted, row) => {
        const part = ({ data, dims }) => [...data.subarray(row * dims[1], (row + 1) * dims[1])];
        const classes = part(best).flatMap((slot) => (slot < 0 ? [] : slots[slot]));
        found.push({ classes, scores: part(scores).slice(0, classes.length), accepted: !!accepted });
      });
    });
    return found;
  }

  add(inputs, labels) {
    return this.#change(async (pool) => {
      if (labels.length !== countRows(inputs)) throw new Error("Give one label for each row.");
      const slots = slotsOf(pool);
      const given = labels.map((name) => slotFor(slots, name));
      pool.set("arctune.classes", new Tensor("uint8", utf8(slots.join("\0") + "\0")));
      await this.#embed(pool, inputs, (first, end) =>
        this.#run(pool.set("arctune.slots", int64(given.slice(first, end))), "add"),
      );
    });
  }

  remove(name) {
    return this.#change(async (pool) => {
      const slot = name ? slotsOf(pool).indexOf(name) : -1;
      if (slot < 0) throw new Error(`There is no class '${name}'.`);
      await this.#run(pool.set("arctune.slots", int64([slot])), "forget");
    });
  }

  /** Awaits `progress(done, steps, loss)` after each step. Aborting `signal` cancels, and throws. */
  train({ progress, signal } = {}) {
    return this.#change(async (pool) => {
      await this.#run(pool, "start");
      const steps = scalar(pool, "step_count");
      for (let done = 1; done <= steps; done++) {
        await this.#run(pool, "step");
        await progress?.(done, steps, scalar(pool, "loss"));
        signal?.throwIfAborted();
      }
    });
  }

  #change(operation) {
    return this.#changes(async () => {
      const pool = new Map(this.#state);
      await operation(pool);
      await this.#run(pool, "settle");
      this.#state = new Map([...this.#state.keys()].map((name) => [name, pool.get(name)]));
    });
  }

  async #embed(pool, inputs, each) {
    const [count, names] = [countRows(inputs), this.#sessions.frozen.inputNames];
    if (String(Object.keys(inputs).sort()) !== String([...names].sort())) {
      throw new Error(`The model's inputs are ${names.join(", ")}.`);
    }
    for (let first = 0; first < count; first += this.#rows) {
      const end = Math.min(first + this.#rows, count);
      for (const [name, { type, data, dims }] of Object.entries(inputs)) {
        const rows = data.slice((first * data.length) / count, (end * data.length) / count);
        pool.set(name, new Tensor(type, rows, [end - first, ...dims.slice(1)]));
      }
      await this.#run(pool, "frozen");
      await this.#run(pool, "embed");
      if (scalar(pool, "faults")) throw new Error("The embedding of a row is not finite.");
      await each(first, end);
    }
  }

  async #run(pool, graph) {
    const session = this.#sessions[graph];
    const feeds = Object.fromEntries(session.inputNames.map((name) => [name, pool.get(name)]));
    const outputs = await this.#runs(() => session.run(feeds));
    for (const name in outputs) pool.set(name.replace(/\.next$/, ""), outputs[name]);
  }
}
