// Runs onnxruntime-web for a worker. Messages are those of wire.py: a JSON header, then the bytes of its arrays.

// By ONNX's numbers for element types: onnxruntime-web's name, the array that holds one, and its bits.
const TYPES = {
  1: ["float32", Float32Array, 32], 2: ["uint8", Uint8Array, 8], 3: ["int8", Int8Array, 8],
  4: ["uint16", Uint16Array, 16], 5: ["int16", Int16Array, 16], 6: ["int32", Int32Array, 32],
  7: ["int64", BigInt64Array, 64], 9: ["bool", Uint8Array, 8], 10: ["float16", Uint16Array, 16],
  11: ["float64", Float64Array, 64], 12: ["uint32", Uint32Array, 32], 13: ["uint64", BigUint64Array, 64],
  21: ["uint4", Uint8Array, 4], 22: ["int4", Int8Array, 4],
};
const sessions = new Map();
let ort, log = [];

// The runtime tells where nodes run, and which passes it has, only on the console.
for (const level of ["log", "info", "debug", "warn", "error"]) console[level] = (...words) => log.push(words.join(" "));

const methods = {
  async start(provider) {
    // Each provider gets the bundle that its users ship, since the bundles have different CPU kernels.
    ort = await import(`./ort.${provider}.min.mjs`);
    ort.env.wasm.numThreads = 1;
    const versions = {"onnxruntime-web": ort.env.versions.web, browser: navigator.userAgent.match(/Chrome\/(\d+)/)?.[1] ?? ""};
    if (provider === "webgpu") {
      const adapter = await navigator.gpu?.requestAdapter();
      if (!adapter) throw new Error("the browser finds no WebGPU adapter");
      versions.adapter = `${adapter.info.vendor} ${adapter.info.architecture}`;
    }
    return versions;
  },

  async load(key, model, options) {
    sessions.set(key, await ort.InferenceSession.create(model, options));
  },

  async run(key, feeds) {
    const session = sessions.get(key), outputs = await session.run(feeds);
    return session.outputNames.map(name => outputs[name]);
  },

  async release(keys) {
    for (const key of keys) {
      await sessions.get(key)?.release();
      sessions.delete(key);
    }
  },

  replace() {
    location.reload();
    return new Promise(() => {});
  },
};

function decode(message) {
  let position = 8 + Number(new DataView(message).getBigUint64(0, true));
  const take = size => message.slice(position, position += size);
  const value = item => {
    if (Array.isArray(item)) return item.map(value);
    if (item === null || typeof item !== "object") return item;
    if (item.dict) return Object.fromEntries(item.dict.map(([key, part]) => [key, value(part)]));
    if (item.strings) return new ort.Tensor("string", item.strings, item.shape);
    if ("bytes" in item) return new Uint8Array(take(item.bytes));
    const [name, Holder, bits] = TYPES[item.tensor], count = item.shape.reduce((a, b) => a * b, 1);
    return new ort.Tensor(name, new Holder(take(Math.ceil(count * bits / 8))), item.shape);
  };
  return value(JSON.parse(new TextDecoder().decode(message.slice(8, position))));
}

function encode(message) {
  const buffers = [];
  const item = value => {
    if (Array.isArray(value)) return value.map(item);
    if (value === null || typeof value !== "object") return value ?? null;
    if (!(ort && value instanceof ort.Tensor)) return {dict: Object.entries(value).map(([key, part]) => [key, item(part)])};
    if (value.type === "string") return {strings: value.data, shape: value.dims};
    buffers.push(value.data.slice());
    return {tensor: Number(Object.keys(TYPES).find(code => TYPES[code][0] === value.type)), shape: value.dims};
  };
  const header = new TextEncoder().encode(JSON.stringify(item(message)));
  return new Blob([new BigUint64Array([BigInt(header.length)]), header, ...buffers]);
}

async function answer(request) {
  log = [];
  try {
    const [method, ...given] = decode(request);
    // An exception in the runtime's asynchronous code can leave its promise open for ever.
    const thrown = new Promise((_, fail) => onerror = onunhandledrejection = event => fail(event.reason ?? event));
    return encode({result: await Promise.race([methods[method](...given), thrown]), log: log.join("\n")});
  } catch (error) {
    const message = typeof error === "number" ? "the runtime threw an exception" : String(error?.message ?? error);
    return encode({error: message, log: log.join("\n")});
  }
}

await new Promise(opened => (globalThis.lifeline = new EventSource("lifeline")).onopen = opened);
for (let body = encode({result: "ready", log: ""}); ; ) {
  body = await answer(await (await fetch("next", {method: "POST", body})).arrayBuffer());
}
