// Evaluated in the page. The files take turns, and each keeps its least CPU time.
async ({ files, width, counts }) => {
  const ort = await import("/onnxruntime/ort.webgpu.min.mjs");
  ort.env.wasm.numThreads = 1;
  const sessions = [];
  for (const file of files) {
    const externalData = [{ path: `${file}_data`, data: `/model/${file}_data` }];
    const options = { executionProviders: ["wasm"], externalData };
    sessions.push(await ort.InferenceSession.create(`/model/${file}`, options));
  }
  const least = files.map(() => counts.map(() => Infinity));
  for (let round = 0; round < 8; round++) {
    for (const [column, count] of counts.entries()) {
      const x = new ort.Tensor(Float32Array.from({ length: count * width }, Math.random), [1, count, width]);
      for (const [row, session] of sessions.entries()) {
        const started = await cpuClock();
        await session.run({ x });
        least[row][column] = Math.min(least[row][column], (await cpuClock()) - started);
      }
    }
  }
  return least;
};
