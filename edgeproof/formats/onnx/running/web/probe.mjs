// Use a model as an app would, in Node or a browser, and report what happened. Python judges it.
import { encode } from "./encode.mjs";

// What the model throws becomes `error`.
export async function attempt(transformers, name, request) {
  try {
    return await (request.task ? encode : probe)(transformers, name, request);
  } catch (error) {
    const text = String(error?.message ?? error).split("\n")[0];
    if (text.startsWith("no available backend")) throw error; // onnxruntime itself did not start.
    return { error: text };
  }
}

async function probe({ pipeline, DynamicCache, Tensor }, name, request) {
  const started = performance.now();
  const generate = await pipeline("text-generation", name, request.options);
  const report = { load_seconds: (performance.now() - started) / 1000 };
  const { model, tokenizer } = generate;

  const integers = (rows) =>
    new Tensor("int64", BigInt64Array.from(rows.flat(), BigInt), [rows.length, rows[0].length]);

  // One pipeline() call. `steer` sees each step's logits, and may change them.
  async function call(prompt, most, steer = () => {}) {
    const puts = [];
    const times = [];
    const streamer = {
      put(rows) {
        puts.push(rows[0].map(Number));
        times.push(performance.now());
      },
      end() {},
    };
    const processor = (_, logits) => (steer(logits.data), logits);
    await generate(prompt.messages ?? prompt, {
      tools: prompt.tools,
      max_new_tokens: most,
      do_sample: false,
      streamer,
      logits_processor: [processor],
    });
    const seconds = times.slice(1).map((time, index) => (time - times[index]) / 1000);
    return { prompt: puts[0], answer: puts.slice(1).flat(), seconds };
  }

  // The last row's logits at the end of each of `steps`, through the cache.
  async function feed({ steps, padding, keep }) {
    const logits = [];
    const past = {};
    let length = 0;
    for (const rows of steps) {
      length += rows[0].length;
      const mask = padding.map((pads) => Array.from({ length }, (_, at) => Number(at >= pads)));
      const kept = Math.min(keep, rows[0].length);
      const outputs = await model.forward({
        input_ids: integers(rows),
        attention_mask: integers(mask),
        num_logits_to_keep: new Tensor("int64", [BigInt(kept)], []),
        past_key_values: new DynamicCache(past),
      });
      for (const [key, value] of Object.entries(outputs)) {
        const name = key.replace("present.", "past_key_values.").replace("present_", "past_");
        if (name !== key) past[name] = value;
      }
      const { data, dims } = outputs.logits.to("float32");
      logits.push(base64(data.slice(-kept * dims.at(-1))));
    }
    return logits;
  }

  report.logits = [];
  for (const batch of request.batches) report.logits.push(await feed(batch));
  report.prompts = [];
  for (const prompt of request.prompts) report.prompts.push((await call(prompt, 1)).prompt);
  report.texts = request.texts.map((text) => tokenizer.encode(text, { add_special_tokens: false }));
  report.chats = request.chats.map(({ messages, tools, answer }) => {
    try {
      const options = { tools, add_generation_prompt: answer, tokenize: false };
      const text = tokenizer.apply_chat_template(messages, options);
      return tokenizer.encode(text, { add_special_tokens: false });
    } catch (error) {
      return String(error?.message ?? error);
    }
  });
  report.answers = [];
  const goOn = (logits) => request.stops.forEach((stop) => (logits[stop] = -Infinity));
  for (const prompt of request.questions) report.answers.push(await call(prompt, request.tokens, goOn));
  report.ignored_stops = [];
  for (const stop of request.forced_stops) {
    const { answer } = await call("Stop", 2, (logits) => (logits.fill(-Infinity)[stop] = 0));
    if (answer.length > 1) report.ignored_stops.push(stop);
  }
  await generate.dispose();
  return report;
}

function base64(floats) {
  const bytes = new Uint8Array(floats.buffer);
  let text = "";
  for (let start = 0; start < bytes.length; start += 8192) {
    text += String.fromCharCode(...bytes.subarray(start, start + 8192));
  }
  return btoa(text);
}
