"""An encoder from its token ids to its finished vector, or to its logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from edgeproof.checkpoint.encoder import Dense, Encoder
from edgeproof.checkpoint.kind import DECODERS
from edgeproof.checkpoint.reader import Reader
from edgeproof.encoders.families import bert, decoder, modernbert
from edgeproof.encoders.ops import BEFORE_LAST, Norm, Ops, V
from edgeproof.records.encoding import TAGGER

Head = list[nn.Module | str]
"""Layers, norms, and the names of activations, in order."""


@dataclass(frozen=True)
class Program:
    """An encoder, with the tokenizer whose ids it is given."""

    encoder: Encoder
    reader: Reader

    @property
    def body(self) -> Any:
        return self.encoder.model.base_model

    @property
    def has_types(self) -> bool:
        """Whether it takes token types: it reads pairs, and tells their two texts apart so."""
        types = bert.types_of(self.body) if hasattr(self.body, "embeddings") else None
        has_table = types is not None and len(types) > 1
        return has_table and self.encoder.encoding.takes_pairs and self.reader.has_types

    @property
    def pooling(self) -> tuple[str, ...]:
        """Empty for a token classifier."""
        encoding = self.encoder.encoding
        config = self.encoder.config
        if encoding.pooling or encoding.kind == TAGGER:
            return encoding.pooling
        if config.model_type not in DECODERS:
            return (getattr(config, "classifier_pooling", "cls"),)
        # transformers scores the last token that is not padding, and one token may also close.
        is_padding = self.reader.closing is not None and self.reader.closing == config.pad_token_id
        return (BEFORE_LAST if is_padding else "lasttoken",)

    @property
    def head(self) -> Head:
        """A classifier's or a reranker's own."""
        model = self.encoder.model
        config = self.encoder.config
        family = config.model_type
        if self.encoder.encoding.pooling:
            return []
        if family in DECODERS:
            return [model.score]
        if family == "modernbert":
            before = [model.head.dense, config.classifier_activation, model.head.norm]
            return [*before, model.classifier]
        if self.encoder.encoding.kind == TAGGER:
            return [model.classifier]
        match family:
            case "bert":
                return [self.body.pooler.dense, "tanh", model.classifier]
            case "albert":
                return [self.body.pooler, "tanh", model.classifier]
            case "distilbert":
                return [model.pre_classifier, "relu", model.classifier]
            case "deberta-v2":
                return [model.pooler.dense, config.pooler_hidden_act, model.classifier]
        activation = "gelu" if family == "electra" else "tanh"
        return [model.classifier.dense, activation, model.classifier.out_proj]

    @property
    def width(self) -> int:
        """How many numbers it gives for a text, or for a token."""
        width: int = self.encoder.config.hidden_size * max(len(self.pooling), 1)
        dense = [step.linear for step in self.encoder.steps if isinstance(step, Dense)]
        for layer in (*self.head, *dense):
            width = layer.out_features if isinstance(layer, nn.Linear) else width
        return min(width, self.encoder.encoding.dimensions or width)

    def states(self, ops: Ops[V]) -> V:
        family = self.encoder.config.model_type
        states = decoder.states if family in DECODERS else bert.states
        if family == "modernbert":
            states = modernbert.states
        return states(ops, self.body, self.encoder.encoding.limit, self.has_types)

    def run(self, ops: Ops[V]) -> V:
        encoding = self.encoder.encoding
        x = self.states(ops)
        if self.pooling:
            x = ops.pool(x, self.pooling)
        for part in self.head:
            x = ops.activated(x, part) if isinstance(part, str) else _layer(ops, x, part)

        width = self.encoder.config.hidden_size * len(self.pooling)
        for step in self.encoder.steps:
            x = _step(ops, x, step, width)
            width = step.linear.out_features if isinstance(step, Dense) else width
        if encoding.dimensions and encoding.dimensions < width:
            x = ops.split(x, [encoding.dimensions, width - encoding.dimensions])[0]
        return x


def _layer(ops: Ops[V], x: V, module: nn.Module) -> V:
    return ops.dense(x, module) if isinstance(module, nn.Linear) else ops.normed(x, module)


def _step(ops: Ops[V], x: V, step: nn.Module, width: int) -> V:
    if isinstance(step, Dense):
        y = ops.activated(ops.dense(x, step.linear), step.activation)
        return ops.add(y, _layer(ops, x, step.residual)) if step.residual else y
    if isinstance(step, nn.LayerNorm):
        return ops.normed(x, step)
    unit_length = Norm(torch.full([width], width**-0.5), None, eps=1e-24, centred=False)
    return ops.norm(x, unit_length)
