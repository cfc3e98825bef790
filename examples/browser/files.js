// A bundle's manifest and states, as docs/bundle-format.md gives them.
import { Tensor } from "onnxruntime-web";

const MAGIC = "arctune state 1\n";
// By ONNX's numbers. Typed arrays are little-endian wherever WebAssembly runs in a browser.
const TYPES = new Map([
  [1, ["float32", Float32Array]],
  [2, ["uint8", Uint8Array]],
  [3, ["int8", Int8Array]],
  [6, ["int32", Int32Array]],
  [7, ["int64", BigInt64Array]],
  [9, ["bool", Uint8Array]],
  [10, ["float16", Uint16Array]],
  [11, ["float64", Float64Array]],
]);
const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
  return value;
});

export const utf8 = (text) => new TextEncoder().encode(text);
// A class's name may start with U+FEFF.
export const text = (bytes) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);

function crc32(bytes) {
  return ~bytes.reduce((sum, byte) => CRC_TABLE[(sum ^ byte) & 255] ^ (sum >>> 8), -1) >>> 0;
}

async function download(url) {
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) throw new Error(`Cannot read ${url}: status ${response.status}.`);
  return new Uint8Array(await response.arrayBuffer());
}

/** The id, the most rows of one run, and each file's checked bytes. */
export async function readBundle(folder) {
  const manifest = text(await download(`${folder}/manifest.txt`));
  const [, body, sum] = manifest.match(/^(arctune bundle 1\n.*)end (\w{8})\n$/s) ?? [];
  if (!body || crc32(utf8(body)) !== parseInt(sum, 16)) {
    throw new Error(`${folder}/manifest.txt is damaged, or is not of format 1.`);
  }
  const files = new Map();
  for (const [, name, size, sum] of body.matchAll(/^file (\S+) (\d+) (\w+)$/gm)) {
    const bytes = await download(`${folder}/${name}`);
    if (bytes.length !== Number(size) || crc32(bytes) !== parseInt(sum, 16)) {
      throw new Error(`${folder}/${name} is damaged, or belongs to another bundle.`);
    }
    files.set(name, bytes);
  }
  const field = (name) => body.match(`\n${name} (\\w+)\n`)[1];
  return { id: parseInt(field("id"), 16), rows: Number(field("rows")), files };
}

/** A Map of tensors by name. */
export function decodeState(bytes, id) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const end = bytes.length - 8;
  let place = MAGIC.length;
  if (
    end < place ||
    text(bytes.subarray(0, place)) !== MAGIC ||
    view.getBigInt64(end, true) !== BigInt(crc32(bytes.subarray(0, end)))
  ) {
    throw new Error("The state is damaged, or is not of format 1.");
  }
  const number = () => Number(view.getBigInt64((place += 8) - 8, true));
  const sized = () => {
    const size = number();
    const part = bytes.slice(place, place + size);
    place += size + (-size & 7);
    return part;
  };
  if (number() !== id) throw new Error("The state belongs to another bundle.");
  const tensors = new Map();
  for (let left = number(); left > 0; left--) {
    const name = text(sized());
    const [type, Elements] = TYPES.get(number());
    const shape = Array.from({ length: number() }, number);
    tensors.set(name, new Tensor(type, new Elements(sized().buffer), shape));
  }
  return tensors;
}

export function encodeState(tensors, id) {
  const numbers = (...values) => new Uint8Array(BigInt64Array.from(values, BigInt).buffer);
  const sized = (bytes) => [numbers(bytes.length), bytes, new Uint8Array(-bytes.length & 7)];
  const parts = [utf8(MAGIC), numbers(id, tensors.size)];
  for (const [name, { type, dims, data }] of tensors) {
    const [code] = [...TYPES].find(([, [own]]) => own === type);
    const elements = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    parts.push(...sized(utf8(name)), numbers(code, dims.length, ...dims), ...sized(elements));
  }
  const bytes = new Uint8Array(parts.reduce((size, part) => size + part.length, 8));
  let place = 0;
  for (const part of parts) {
    bytes.set(part, place);
    place += part.length;
  }
  bytes.set(numbers(crc32(bytes.subarray(0, place))), place);
  return bytes;
}
