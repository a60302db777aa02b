// Use an embedding model, a reranker or a classifier as an app would, through its stock pipeline.

export async function encode({ pipeline }, name, request) {
  const started = performance.now();
  const pipe = await pipeline(request.task, name, request.options);
  const report = { load_seconds: (performance.now() - started) / 1000, outputs: [], seconds: [] };
  const { model, tokenizer } = pipe;

  // No pipeline takes pairs, and the one for tokens gives only each token's best label.
  async function logits(texts, pairs) {
    const settings = { padding: true, truncation: true, return_token_type_ids: true };
    const inputs = tokenizer(texts, { ...settings, text_pair: pairs });
    const rows = (await model(inputs)).logits.tolist();
    const masks = inputs.attention_mask.tolist();
    if (request.task !== "token-classification") return rows;
    return rows.map((row, at) => row.filter((_, token) => masks[at][token]));
  }

  async function outputsOf(batch) {
    if (Array.isArray(batch[0])) {
      const [first, second] = [0, 1].map((side) => batch.map((pair) => pair[side]));
      return (await logits(first, second)).map((values) => ({ values }));
    }
    if (request.task === "feature-extraction") {
      return (await pipe(batch, request.pooling)).tolist().map((values) => ({ values }));
    }
    if (request.task === "text-classification") {
      return (await pipe(batch, { top_k: null })).map((labels) => ({ labels }));
    }
    const tags = await pipe(batch, { ignore_labels: [] });
    return (await logits(batch, null)).map((values, at) => ({ values, tags: tags[at] }));
  }

  for (const batch of request.batches) {
    const before = performance.now();
    report.outputs.push(await outputsOf(batch));
    report.seconds.push((performance.now() - before) / 1000);
  }
  await pipe.dispose();
  return report;
}
