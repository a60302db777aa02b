// Runs the model off the page's thread, so that text appears as it is made.
import { library } from "/library.mjs";

const { pipeline, StoppingCriteria, TextStreamer } = library(Math.min(4, navigator.hardwareConcurrency));
const PROMPT_SHARE = 3 / 4; // Of the context. Older turns are dropped to leave the rest for an answer.
let generate;
let settings;

async function load(given) {
  settings = given;
  const progress_callback = ({ status, loaded, total }) => {
    if (status === "progress_total") postMessage({ kind: "progress", loaded, total });
  };
  generate = await pipeline("text-generation", "model", { ...settings.options, progress_callback });
  postMessage({ kind: "ready", chat: Boolean(generate.tokenizer.chat_template) });
}

// The prompt, its length in tokens, and how many of the oldest messages it leaves out.
function fit(system, messages) {
  const { tokenizer } = generate;
  if (!tokenizer.chat_template) {
    const prompt = messages.at(-1).content;
    return { prompt, length: tokenizer.encode(prompt).length, dropped: 0 };
  }
  const head = system ? [{ role: "system", content: system }] : [];
  for (let dropped = 0; ; dropped += 2) {
    const prompt = [...head, ...messages.slice(dropped)];
    const text = tokenizer.apply_chat_template(prompt, { tokenize: false, add_generation_prompt: true });
    const { length } = tokenizer.encode(text, { add_special_tokens: false });
    if (length <= settings.context * PROMPT_SHARE || dropped === messages.length - 1) {
      return { prompt, length, dropped };
    }
  }
}

// What to say of a prompt that does not fit, and the page's field to blame: the longer of the two.
function tooLong(system, message, length) {
  const count = (text) => generate.tokenizer.encode(text, { add_special_tokens: false }).length;
  const whole = `${length} tokens, and the context holds ${settings.context}`;
  if (generate.tokenizer.chat_template && count(system) > count(message)) {
    return { field: "system", text: `The system prompt takes ${count(system)} of ${whole}. Shorten the system prompt.` };
  }
  return { field: "prompt", text: `The prompt has ${whole}. Shorten it.` };
}

// WASM never yields to the event loop while it generates, so Stop is a flag in shared memory.
class Stopped extends StoppingCriteria {
  _call(rows) {
    return rows.map(() => Atomics.load(settings.stop, 0) === 1);
  }
}

async function answer({ system, messages }) {
  const { prompt, length, dropped } = fit(system, messages);
  const room = settings.context - length;
  if (room < 1) return postMessage({ kind: "error", ...tooLong(system, messages.at(-1).content, length) });
  if (dropped) postMessage({ kind: "dropped", count: dropped });
  let first;
  let finished;
  let tokens = 0;
  let whole = "";
  const streamer = new TextStreamer(generate.tokenizer, {
    skip_prompt: true,
    callback_function(text) {
      whole += text;
      postMessage({ kind: "text", text: whole });
    },
    token_callback_function([token]) {
      first ??= performance.now();
      finished = settings.stops.includes(Number(token));
      tokens += 1;
      if (tokens > 1) {
        postMessage({ kind: "speed", tokens, rate: ((tokens - 1) * 1000) / (performance.now() - first) });
      }
    },
  });
  await generate(prompt, { streamer, max_new_tokens: room, stopping_criteria: [new Stopped()] });
  postMessage({ kind: "done", text: whole, ending: finished ? "model" : tokens < room ? "stop" : "context" });
}

onmessage = ({ data }) =>
  (data.options ? load(data) : answer(data)).catch((error) =>
    postMessage({ kind: "error", text: String(error?.message ?? error) }),
  );
