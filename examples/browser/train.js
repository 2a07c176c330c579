// Training with ortgrad's files: all that a host needs.
export const device = (await navigator.gpu?.requestAdapter()) ? "webgpu" : "wasm";
const ort = await import(`./node_modules/onnxruntime-web/dist/ort.${device}.min.mjs`);

const TYPES = { F32: ["float32", Float32Array], I64: ["int64", BigInt64Array] };

async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} is missing`);
  return response.arrayBuffer();
}

// `path` has no suffix. For WebGPU, it loads what `ortgrad.for_webgpu` made of the file,
// and the tensors of `state` stay on the GPU from one step to the next.
export async function loadModel(path, state = {}) {
  if (device === "wasm") return ort.InferenceSession.create(await download(`${path}.onnx`));
  const weights = Object.keys(state).filter((name) => state[name].dims.length > 0);
  return ort.InferenceSession.create(await download(`${path}.webgpu.onnx`), {
    // With the default layout, Conv can be wrong for 6 channels, as in the gradient of a batch of 6.
    executionProviders: [{ name: "webgpu", preferredLayout: "NCHW" }],
    preferredOutputLocation: Object.fromEntries(
      weights.map((name) => [`${name}.next`, "gpu-buffer"]),
    ),
  });
}

// A safetensors file is the length of a JSON header, that header, and the data.
export async function loadTensors(url) {
  const file = await download(url);
  const start = 8 + Number(new DataView(file).getBigUint64(0, true));
  const { __metadata__, ...header } = JSON.parse(new TextDecoder().decode(file.slice(8, start)));
  const tensors = {};
  for (const [name, { dtype, shape, data_offsets: [from, to] }] of Object.entries(header)) {
    const [type, Numbers] = TYPES[dtype];
    tensors[name] = new ort.Tensor(type, new Numbers(file.slice(start + from, start + to)), shape);
  }
  return tensors;
}

export function rows(tensor, picks) {
  const width = tensor.size / tensor.dims[0];
  const data = new tensor.data.constructor(picks.length * width);
  picks.forEach((row, i) => data.set(tensor.data.subarray(row * width, (row + 1) * width), i * width));
  return new ort.Tensor(tensor.type, data, [picks.length, ...tensor.dims.slice(1)]);
}

// Updates `state`, and returns the loss.
export async function step(model, state, batch) {
  const { loss, ...next } = await model.run({ ...state, ...batch });
  for (const [output, value] of Object.entries(next)) {
    const name = output.slice(0, -".next".length);
    state[name].dispose();
    state[name] = value;
  }
  return loss.data[0];
}
