"""WordPiece and Unigram models that are the same in every run.

Their own trainers number the pieces in a hash table's order, and so give a random model other
embeddings each time. BPE's does not, so these take its pieces.
"""

import random

from tokenizers import Tokenizer, models, trainers


def word_pieces(splitter, texts, size, special, letters=()):
    """For the tokenizer `splitter`. The last special token is the unknown one."""
    text = splitter.normalizer.normalize_str(" ".join(texts))
    words = {word for word, _ in splitter.pre_tokenizer.pre_tokenize_str(text)}
    tokens = list(special)
    for piece in _merged(splitter, texts, size, letters):
        if len(piece) == 1 or any(word.startswith(piece) for word in words):
            tokens.append(piece)
        if any(piece in word[1:] for word in words):
            tokens.append(f"##{piece}")
    vocabulary = {token: at for at, token in enumerate(tokens[:size])}
    return models.WordPiece(vocabulary, unk_token=special[-1])


def scored_pieces(splitter, texts, size):
    """Each piece with a log-probability. No two ways to split a word tie."""
    choose = random.Random(0)
    return [(piece, choose.uniform(-9, -5)) for piece in _merged(splitter, texts, size)]


def _merged(splitter, texts, size, letters=()):
    made = Tokenizer(models.BPE())
    made.normalizer = splitter.normalizer
    made.pre_tokenizer = splitter.pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=list(letters), show_progress=False
    )
    made.train_from_iterator(texts, trainer)
    return sorted(made.get_vocab(), key=made.token_to_id)
