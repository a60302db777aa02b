"""The engine with a file's tokenizer and metadata, around a model that says what it is told to.

It starts in a moment, and shows what the engine does to a chat whatever the real model would say.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import litert_lm
import torch

from edgeproof.checkpoint.tokenizer import Message, Tools
from edgeproof.formats.litertlm.container import DECODER, Section, SectionType
from edgeproof.formats.litertlm.running.engine import WatchedEngine, refusals, rendered_history
from edgeproof.formats.litertlm.writing.attention import Attention
from edgeproof.formats.litertlm.writing.positions import Positions
from edgeproof.formats.litertlm.writing.subgraph import FLOAT, INT, Subgraph
from edgeproof.formats.litertlm.writing.tflite import Model

CONTEXT = 8192
PREFILL_LENGTH = 64
CERTAIN = 100.0
"""The logit of the token that it is to say. All others are 0."""


@dataclass
class Offered(litert_lm.Tool):
    """A tool that is only described to the model."""

    description: Mapping[str, Any]

    def get_tool_description(self) -> dict[str, Any]:
        return dict(self.description)

    def execute(self, param: Mapping[str, Any]) -> None:
        raise NotImplementedError("Calls are returned, and never made.")


def conversation_in(engine: Any, history: Sequence[Message], tools: Tools, **settings: Any) -> Any:
    """A greedy `Conversation`, which returns tool calls to its caller."""
    return engine.create_conversation(
        messages=list(history),
        tools=[Offered(each) for each in tools or ()],
        automatic_tool_calling=False,
        sampler_config=litert_lm.SamplerConfig(top_k=1),
        **settings,
    )


class Parrot:
    def __init__(
        self, metadata: Any, tokenizer: Section, vocabulary: int, script: Sequence[int] = (0,)
    ) -> None:
        """It answers every prompt with the tokens of `script`."""
        model = _parrot(vocabulary, script)
        sections = [
            Section.of(SectionType.LlmMetadataProto, metadata.SerializeToString()),
            tokenizer,
            Section.of_model(DECODER, model.pieces),
        ]
        self._watched = WatchedEngine("model.litertlm", sections, max_num_tokens=CONTEXT)
        self.engine = self._watched.engine
        start = self.engine.bos_token_id
        self.start: list[int] = [] if start is None else [start]
        """What the engine puts before every chat."""
        self.stop_ids = [ids[0] for ids in self.engine.eos_token_ids if len(ids) == 1]

    def render(
        self, messages: Sequence[Message], tools: Tools, answer: bool = True, **settings: Any
    ) -> str:
        """These messages as text, without `start`. With `answer`, it is the prompt for one."""
        history = messages[:-1] if answer else messages
        with (
            refusals("render the chat"),
            conversation_in(self.engine, history, tools, **settings) as conversation,
        ):
            if answer:
                return str(conversation.render_message_to_string(messages[-1]))
            return rendered_history(conversation)

    def last_prompt(self) -> list[int]:
        """All that the cache held when the model began its last answer."""
        positions, caches = self._watched.captured("pre_input_pos", "post_kv_cache_k_0")
        first_decoded = min(int(each) for each in positions if len(each) == 1)
        return list(map(int, caches[-1].flatten()[: first_decoded + 1]))


def _parrot(vocabulary: int, script: Sequence[int]) -> Model:
    """One state holds the tokens by position, and the other how many it has said since a prompt."""
    model = Model()
    shape = (1, 1, CONTEXT, 1)
    for name, count in ((f"prefill_{PREFILL_LENGTH}", PREFILL_LENGTH), ("decode", 1)):
        g = Subgraph(model, name)
        tokens = g.reshape(g.cast(g.input("tokens", (1, count), INT), FLOAT), 1, count, 1, 1)
        held = Attention(Positions(g, count, CONTEXT)).extend("kv_cache_k_0", tokens)
        said = g.input("kv_cache_v_0", shape)
        if count > 1:
            g.publish({"kv_cache_k_0": held, "kv_cache_v_0": g.mul(said, 0)})
            continue
        index = g.reshape(g.cast(g.slice(said, 0, 1, axis=2), INT), 1)
        token = g.gather(g.constant(script, INT), g.clamp(index, 0, len(script) - 1), axis=0)
        chosen = g.cast(g.binary("EQUAL", token, torch.arange(vocabulary)[None, None]), FLOAT)
        logits = g.mul(chosen, CERTAIN)
        g.publish({"kv_cache_k_0": held, "kv_cache_v_0": g.add(said, 1), "logits": logits})
    return model
