// Transformers.js in a page or worker, with every file coming from edgeproof's own server.
import * as transformers from "/transformers/transformers.js";

export function library(threads) {
  const { env } = transformers;
  env.allowRemoteModels = false;
  env.allowLocalModels = true;
  env.localModelPath = "/";
  env.useBrowserCache = env.useWasmCache = false;
  // Keep the build that Transformers.js chose for this browser, and change only where it is.
  const { wasm } = env.backends.onnx;
  for (const [kind, url] of Object.entries(wasm.wasmPaths)) {
    wasm.wasmPaths[kind] = `/onnxruntime/${url.split("/").at(-1)}`;
  }
  if (threads) wasm.numThreads = threads;
  return transformers;
}
