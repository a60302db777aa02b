// Runs the model off the page's thread, so that text appears as it is made.
import { library } from "/library.mjs";

const { pipeline, TextStreamer } = library(Math.min(4, navigator.hardwareConcurrency));
let generate;

async function load(options) {
  const progress_callback = ({ status, loaded, total }) => {
    if (status === "progress_total") postMessage({ kind: "progress", loaded, total });
  };
  generate = await pipeline("text-generation", "model", { ...options, progress_callback });
  postMessage({ kind: "ready", chat: Boolean(generate.tokenizer.chat_template) });
}

async function answer(messages) {
  let first;
  let tokens = 0;
  let whole = "";
  const streamer = new TextStreamer(generate.tokenizer, {
    skip_prompt: true,
    callback_function(text) {
      whole += text;
      postMessage({ kind: "text", text: whole });
    },
    token_callback_function() {
      first ??= performance.now();
      tokens += 1;
      if (tokens > 1) {
        postMessage({ kind: "speed", tokens, rate: ((tokens - 1) * 1000) / (performance.now() - first) });
      }
    },
  });
  const prompt = generate.tokenizer.chat_template ? messages : messages.at(-1).content;
  await generate(prompt, { streamer });
  postMessage({ kind: "done", text: whole });
}

onmessage = ({ data }) =>
  (data.options ? load(data.options) : answer(data.messages)).catch((error) =>
    postMessage({ kind: "error", text: String(error?.message ?? error), loaded: Boolean(generate) }),
  );
