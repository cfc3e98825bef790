import { Tensor } from "onnxruntime-web";
import { readBundle } from "./files.js";
import { Learner } from "./learner.js";
import { Pad, SIDE } from "./pad.js";

const $ = (id) => document.getElementById(id);
const say = (message) => ($("status").textContent = message);
const pad = new Pad($("pad"), predict);
const drawing = () => ({ sketch: new Tensor("float32", pad.pixels(), [1, SIDE * SIDE]) });
let learner, store, key;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children); // a string becomes text, never markup
  return node;
}

async function predict() {
  const [found] = learner && pad.strokes.length ? await learner.predict(drawing(), 3) : [];
  $("answer").textContent = !found ? "" : found.accepted ? found.classes[0] : "Not sure";
  const guesses = (found?.classes ?? []).map((name, i) => {
    const value = found.scores[i];
    return element("li", {}, element("bdi", {}, name), element("meter", { value }), value.toFixed(2));
  });
  $("guesses").replaceChildren(...guesses);
}

function listClasses() {
  const items = learner.classes.map((name) => {
    const forget = () => confirm(`Forget '${name}' and its examples?`) && remove(name);
    const own = element("button", { onclick: () => teach(name) }, name);
    const cross = element("button", { onclick: forget, ariaLabel: `Forget ${name}` }, "×");
    return element("li", {}, own, cross);
  });
  $("classes").replaceChildren(...items);
  $("examples").textContent = learner.examples;
}

/** Runs one change with the controls off, saves, and shows the message that it returns. */
async function change(operation) {
  $("controls").disabled = true;
  try {
    const message = await operation();
    await store.put(key, new Response(learner.save()));
    say(message);
  } catch (error) {
    say(error.message);
  }
  listClasses();
  await predict();
  $("controls").disabled = false;
}

function teach(name) {
  if (!pad.strokes.length) return say("Draw something first.");
  return change(async () => {
    await learner.add(drawing(), [name]);
    $("name").value = "";
    pad.clear();
    return `Kept as '${name}'.`;
  });
}

function remove(name) {
  return change(async () => {
    await learner.remove(name);
    return `Forgot '${name}'.`;
  });
}

async function train() {
  if (!learner.examples) return say("Give it an example first.");
  const stop = new AbortController();
  $("cancel").onclick = () => stop.abort(new Error("Cancelled. Nothing changed."));
  $("cancel").disabled = false;
  let painted = -Infinity;
  const progress = async (value, max, loss) => {
    Object.assign($("progress"), { value, max });
    say(`Step ${value} of ${max}, loss ${loss.toFixed(3)}`);
    if (performance.now() - painted < 30) return;
    await new Promise((resume) => setTimeout(resume)); // to paint, and to hear Cancel
    painted = performance.now();
  };
  await change(async () => {
    await learner.train({ progress, signal: stop.signal });
    return "Trained.";
  });
  $("progress").value = 0;
  $("cancel").disabled = true;
}

function download() {
  const href = URL.createObjectURL(new Blob([learner.save()]));
  element("a", { href, download: "learnt.state" }).click();
  URL.revokeObjectURL(href);
}

async function reset() {
  if (!confirm("Forget all that this page has learnt?")) return;
  await store.delete(key);
  location.reload();
}

async function open() {
  if (!isSecureContext) throw new Error("Serve this page from localhost, or over HTTPS.");
  const bundle = await readBundle("bundle");
  key = `${bundle.id}.state`; // so a new bundle leaves an earlier one's state alone
  // One tab at a time holds the state, or each would save over the other's examples.
  if ((await navigator.locks.query()).held.some(({ name }) => name === key)) {
    say("Waiting for this page's other tab to close.");
  }
  await new Promise((held) => navigator.locks.request(key, () => new Promise(() => held())));
  store = await caches.open("arctune");
  $("reset").disabled = false;
  const saved = await store.match(key);
  learner = await Learner.open(bundle, saved && new Uint8Array(await saved.arrayBuffer()));
  listClasses();
  await predict();
  $("controls").disabled = false;
  say("Ready.");
}

$("clear").onclick = () => {
  pad.clear();
  predict();
};
$("teach").onsubmit = (event) => {
  event.preventDefault();
  teach($("name").value.trim().normalize());
};
$("train").onclick = train;
$("download").onclick = download;
$("reset").onclick = reset;
open().catch((error) => say(error.message));
