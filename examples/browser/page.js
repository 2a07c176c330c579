import { device, loadModel, loadTensors, rows, step } from "./train.js";

const query = new URLSearchParams(location.search);
const STEPS = Number(query.get("steps") ?? 200), BATCH = Number(query.get("batch") ?? 64);
const [axes, curve, status, again] = ["axes", "curve", "status", "again"].map((id) =>
  document.getElementById(id),
);

// The loss is on a logarithmic scale, from 0.001 to 10.
const x = (count) => 50 + (650 * count) / STEPS;
const y = (loss) => 20 + 65 * (1 - Math.log10(Math.max(loss, 0.001)));
for (const loss of [10, 1, 0.1, 0.01, 0.001]) {
  axes.innerHTML += `<line x1="${x(0)}" x2="${x(STEPS)}" y1="${y(loss)}" y2="${y(loss)}" />
    <text x="${x(0) - 8}" y="${y(loss) + 4}" text-anchor="end">${loss}</text>`;
}
for (let count = 0; count <= STEPS; count += Math.ceil(STEPS / 4)) {
  axes.innerHTML += `<text x="${x(count)}" y="298" text-anchor="middle">${count}</text>`;
}
axes.innerHTML += `<text x="${x(STEPS / 2)}" y="316" text-anchor="middle">step</text>
  <text x="${x(0)}" y="12">loss</text>`;

document.getElementById("device").textContent = device === "webgpu" ? "WebGPU" : "the CPU";
const data = await loadTensors("model/digits.safetensors");
const train = await loadModel("model/train", await loadTensors("model/state.safetensors"));
const evaluate = await loadModel("model/eval");

async function accuracy(state) {
  const labels = data.test_labels;
  const { logits } = await evaluate.run({ ...state, images: data.test_images, labels });
  const right = labels.data.filter((label, i) => {
    const scores = logits.data.subarray(10 * i, 10 * i + 10);
    return scores[Number(label)] === Math.max(...scores);
  });
  return right.length / labels.size;
}

async function run() {
  again.disabled = true;
  const state = await loadTensors("model/state.safetensors");
  const firstRate = state["optimizer.lr"].data[0];
  const points = [];
  for (let count = 1; count <= STEPS; count++) {
    state["optimizer.lr"].data[0] = firstRate * (1 - (count - 1) / STEPS);
    const picks = Array.from({ length: BATCH }, () => Math.floor(Math.random() * data.labels.size));
    const batch = { images: rows(data.images, picks), labels: rows(data.labels, picks) };
    const loss = await step(train, state, batch);
    points.push(`${x(count)},${y(loss)}`);
    curve.setAttribute("points", points.join(" "));
    status.textContent = `Step ${count} of ${STEPS}: loss ${loss.toFixed(4)}`;
    await new Promise((resolve) => setTimeout(resolve)); // Lets the page draw.
  }
  status.textContent = `Accuracy on held-out images: ${(100 * (await accuracy(state))).toFixed(1)}%`;
  for (const tensor of Object.values(state)) tensor.dispose();
  again.disabled = false;
}

again.onclick = run;
await run();
