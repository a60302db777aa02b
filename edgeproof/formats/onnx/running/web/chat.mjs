const $ = (id) => document.getElementById(id);
const settings = await (await fetch("/settings.json")).json();
const { name, options, context } = settings;
$("system").value = settings.system ?? "";
const device = new URLSearchParams(location.search).get("device")?.toLowerCase() || "wasm";
const stop = new Int32Array(new SharedArrayBuffer(4));
const worker = new Worker("/worker.mjs", { type: "module" });
const ENDINGS = {
  stop: "You stopped this answer.",
  context: `The answer was cut here: it filled the context of ${context} tokens.`,
};
const messages = [];
let ready; // The status of an empty chat, once the model has loaded.
let speed;
let question;
let reply;

// Keep the end in view, unless the reader has scrolled away from it.
function following(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 4;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function show(role, text, place = (bubble) => $("log").append(bubble)) {
  const bubble = Object.assign(document.createElement("p"), { className: role, textContent: text });
  following(() => place(bubble));
  return bubble;
}

function setBusy(busy) {
  $("send").disabled = $("clear").disabled = busy;
  $("stop").disabled = !busy;
  if (!document.activeElement.matches("#system, #log")) $("prompt").focus();
}

function failToLoad(cause) {
  worker.terminate(); // Its other downloads would go on reporting progress.
  worker.onmessage = worker.onerror = null;
  $("progress").hidden = true;
  $("status").textContent = "The model did not load.";
  const missing = /file was not found locally at "\/model\/+(.*)"/.exec(cause);
  const bubble = show("error", missing ? `${missing[1]} is not in the model's folder, or its server has stopped.` : cause);
  if (device !== "wasm") {
    bubble.append(" ", Object.assign(document.createElement("a"), { href: "/", textContent: "Use WASM instead." }));
  }
}

async function gpuFault() {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) return "This browser has no WebGPU, or no GPU that it can use.";
  if (options.dtype.endsWith("16") && !adapter.features.has("shader-f16")) {
    return `${options.dtype} needs fp16, which this GPU lacks.`;
  }
}

const handlers = {
  progress({ loaded, total }) {
    $("progress").value = total ? loaded / total : 0;
    const mb = (bytes) => (bytes / 1e6).toFixed(0);
    $("status").textContent = loaded < total ? `Loading ${mb(loaded)} of ${mb(total)} MB` : "Starting";
  },
  ready({ chat }) {
    $("progress").hidden = true;
    $("system").hidden = !chat;
    ready = chat ? "Ready" : "Ready. This model has no chat template, so it continues your text.";
    $("status").textContent = ready;
    setBusy(false);
  },
  dropped({ count }) {
    const note = `The first ${count} messages no longer fit in the context, so the model does not see them.`;
    show("note", note, (bubble) => question.before(bubble));
  },
  text({ text }) {
    following(() => (reply.textContent = text));
  },
  speed({ tokens, rate }) {
    speed = `${tokens} tokens, ${rate.toFixed(1)} tok/s`;
    if (!$("stop").disabled) $("status").textContent = speed;
  },
  done({ text, ending }) {
    messages.push({ role: "assistant", content: text });
    const note = ENDINGS[ending] ?? (text ? "" : "The model stopped without a word.");
    if (note) show("note", note);
    $("status").textContent = speed ?? ready;
    setBusy(false);
  },
  error({ text, field = "prompt" }) {
    if (!ready) return failToLoad(text);
    const { content } = messages.pop();
    $("prompt").value ||= content;
    $("status").textContent = field === "system" ? "The system prompt is too long." : "That message failed.";
    show("error", text);
    setBusy(false);
    if (field === "system") $("system").focus();
  },
};
worker.onmessage = ({ data }) => handlers[data.kind](data);
worker.onerror = ({ message }) => handlers.error({ text: message ?? "Transformers.js did not start." });

$("form").onsubmit = (event) => {
  event.preventDefault();
  const content = $("prompt").value.trim();
  if (!content || $("send").disabled) return;
  $("prompt").value = "";
  messages.push({ role: "user", content });
  question = show("user", content);
  reply = show("assistant", "");
  $("log").scrollTop = $("log").scrollHeight;
  $("status").textContent = "Reading the prompt";
  speed = undefined;
  Atomics.store(stop, 0, 0);
  setBusy(true);
  worker.postMessage({ system: $("system").value.trim(), messages });
};
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("form").onsubmit(event);
};
$("stop").onclick = () => {
  Atomics.store(stop, 0, 1);
  $("stop").disabled = true;
  $("status").textContent = "Stopping";
};
$("clear").onclick = () => {
  messages.length = 0;
  $("log").replaceChildren();
  $("status").textContent = ready;
  $("prompt").focus();
};

document.title = $("name").textContent = name;
$("build").textContent = `${options.dtype} on ${device}, context of ${context} tokens`;
const fault = device === "webgpu" && (await gpuFault());
if (fault) failToLoad(fault);
else worker.postMessage({ ...settings, options: { ...options, device }, stop });
