// Render chats with the template and the arguments that react-native-executorch 0.10 uses.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const { packages, folders, chats } = JSON.parse(readFileSync(0, "utf8"));
const { Template } = createRequire(`${packages}/`)("@huggingface/jinja");

const texts = folders.map((folder) => {
  const saved = JSON.parse(readFileSync(`${folder}/tokenizer_config.json`, "utf8")).chat_template;
  const source = Array.isArray(saved) ? saved.find((t) => t.name === "default").template : saved;
  return chats.map(([messages, answer, tools]) => {
    try {
      const given = { tools: tools ?? undefined, messages, add_generation_prompt: answer };
      return new Template(source).render(given);
    } catch {
      return null;
    }
  });
});
console.log(JSON.stringify(texts));
