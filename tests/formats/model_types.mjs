// node model_types.mjs SOURCES TYPE...: print the types that Transformers.js cannot run as one file.
import { pathToFileURL } from "node:url";

const [sources, ...types] = process.argv.slice(2);
const load = (path) => import(pathToFileURL(`${sources}/${path}`));
const { PreTrainedModel } = await load("transformers.js");
const { getCacheNames } = await load("configs.js");
const { MODEL_FOR_CAUSAL_LM_MAPPING_NAMES: names } = await load("models/registry.js");
const classes = await load("models/models.js");

const layers = { num_hidden_layers: 1, n_layer: 1, n_layers: 1, num_layers: 1 };
for (const model_type of types) {
  const methods = classes[names.get(model_type)]?.prototype;
  const plain = ["forward", "prepare_inputs_for_generation"].every(
    (name) => methods?.[name] === PreTrainedModel.prototype[name],
  );
  const state = getCacheNames({ model_type, layer_types: ["full_attention"], ...layers });
  if (!plain || !state.has("past_key_values.0.key")) console.log(model_type);
}
