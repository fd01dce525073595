// Trains the bundled classifier without Python, and prints each loss. In this folder:
//   onnx-prism grad ../classifier.onnxtext -o step.onnx --optimizer adamw --initial-state state.onnx
//   npm install --ignore-scripts && node train.mjs
import { InferenceSession, Tensor } from "onnxruntime-node";

const step = await InferenceSession.create("step.onnx");
const state = await (await InferenceSession.create("state.onnx")).run({});
const batch = {
  features: new Tensor("float32", [1, 0, 0, 1], [2, 2]),
  labels: new Tensor("int64", [2n, 0n], [2]),
  learning_rate: new Tensor("float32", [0.1], []),
};

for (let count = 0; count < 20; count++) {
  const results = await step.run({ ...batch, ...state });
  if (results["optimizer.skipped"].data[0]) throw new Error("this batch gives NaN or an infinity");
  for (const name of Object.keys(state)) state[name] = results[`${name}.updated`];
  console.log(results.loss.data[0]);
}
