const $ = (id) => document.getElementById(id);
const { name, options } = await (await fetch("/settings.json")).json();
const device = new URLSearchParams(location.search).get("device") ?? "wasm";
const worker = new Worker("/worker.mjs", { type: "module" });
const messages = [];
let reply;

function show(role, text) {
  const bubble = Object.assign(document.createElement("p"), { className: role, textContent: text });
  $("log").append(bubble);
  bubble.scrollIntoView({ block: "end" });
  return bubble;
}

function setBusy(busy) {
  $("send").disabled = $("clear").disabled = busy;
  if (!busy) $("prompt").focus();
}

const handlers = {
  progress({ loaded, total }) {
    $("progress").value = loaded / total;
    const mb = (bytes) => (bytes / 1e6).toFixed(0);
    $("status").textContent = loaded < total ? `Loading ${mb(loaded)} of ${mb(total)} MB` : "Starting";
  },
  ready({ chat }) {
    $("progress").hidden = true;
    $("status").textContent = chat ? "Ready" : "Ready. This model has no chat template, so it continues your text.";
    setBusy(false);
  },
  text({ text }) {
    reply.textContent = text;
    reply.scrollIntoView({ block: "end" });
  },
  speed({ tokens, rate }) {
    $("status").textContent = `${tokens} tokens, ${rate.toFixed(1)} tok/s`;
  },
  done({ text }) {
    messages.push({ role: "assistant", content: text });
    if (!text) $("status").textContent = "The model stopped without a word.";
    setBusy(false);
  },
  error({ text, loaded }) {
    $("progress").hidden = true;
    $("status").textContent = loaded ? "That message failed." : "The model did not load.";
    messages.pop();
    show("error", text);
    setBusy(!loaded);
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
  show("user", content);
  reply = show("assistant", "");
  $("status").textContent = "Reading the prompt";
  setBusy(true);
  worker.postMessage({ messages });
};
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) $("form").onsubmit(event);
};
$("clear").onclick = () => {
  messages.length = 0;
  $("log").replaceChildren();
};

document.title = $("name").textContent = name;
$("build").textContent = `${options.dtype} on ${device}`;
worker.postMessage({ options: { ...options, device } });
