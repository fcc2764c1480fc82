"""Text to train on, and the packing of documents into rows."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

BYTE_VOCAB_SIZE = 257
IGNORED = -100  # A label that the loss leaves out.
_START = 256


def read(path: str | Path) -> str:
    advice = f"{path} is not UTF-8 text. Save it as UTF-8"
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{advice}: byte {error.start} is {error.object[error.start]:#04x}.") from error
    if "\0" in text:
        raise ValueError(f"{advice}: it has zero bytes, as UTF-16 does.")
    if not text.strip():
        raise ValueError(f"{path} has no text.")
    return text


def paragraphs(paths: Sequence[str | Path] = ()) -> list[str]:
    """The paragraphs of these files, or by default of the language reference that comes with Python."""
    texts = [read(path) for path in paths] or dict.fromkeys(topics.values())
    return [part.strip() for text in texts for part in re.split(r"\n\s*\n", text) if part.strip()]


def byte_tokens(text: str) -> list[int]:
    return [_START, *text.encode()]


def pack(documents: Sequence[Sequence[int]], length: int, *, whole: bool = False) -> dict[str, np.ndarray]:
    """Rows of `length` tokens. A document's segment id is its index.

    A document that passes the end of a row goes on in the next, or with `whole` moves there.
    """
    if length < 1 or not (longest := max(map(len, documents), default=0)):
        raise ValueError(f"Packing needs at least one token and a positive length, got length {length}.")
    if whole and longest > length:
        raise ValueError(f"A document of {longest} tokens does not fit in a row of {length}.")
    starts, end = [], 0
    for document in documents:
        if whole and end % length + len(document) > length:
            end += -end % length
        starts.append(end)
        end += len(document)
    tokens = np.zeros(end + -end % length, np.int32)
    segments = np.full_like(tokens, -1)
    for index, (start, document) in enumerate(zip(starts, documents, strict=True)):
        tokens[start : start + len(document)], segments[start : start + len(document)] = document, index
    return {"input_ids": tokens.reshape(-1, length), "segment_ids": segments.reshape(-1, length)}


def batches(rows: dict[str, np.ndarray], size: int, seed: int = 0) -> Iterator[dict[str, np.ndarray]]:
    """Batches without end. Every row is used once before any is used again."""
    rng, queue = np.random.default_rng(seed), np.empty(0, int)
    while True:
        while len(queue) < size:
            queue = np.append(queue, rng.permutation(len(rows["input_ids"])))
        chosen, queue = np.split(queue, [size])
        yield {name: x[chosen] for name, x in rows.items()}


def masked(
    batches: Iterable[dict[str, np.ndarray]],
    mask_token: int,
    vocab_size: int,
    *,
    special: Collection[int] = (),
    share: float = 0.15,
    seed: int = 0,
) -> Iterator[dict[str, np.ndarray]]:
    """The batches with `labels` for a share of their tokens, drawn anew each time and never among the `special`.

    As for BERT, eight in ten of those become `mask_token`, one becomes a random token, and one stays.
    """
    rng = np.random.default_rng(seed)
    for batch in batches:
        tokens = batch["input_ids"]
        chosen = (rng.random(tokens.shape) < share) & ~np.isin(tokens, list(special))
        fate = np.where(chosen, rng.random(tokens.shape), 1)
        shown = np.select([fate < 0.8, fate < 0.9], [mask_token, rng.integers(vocab_size, size=tokens.shape)], tokens)
        yield batch | {"input_ids": shown.astype(np.int32), "labels": np.where(chosen, tokens, IGNORED)}


def by_length(documents: Sequence[Sequence[int]], *, padding: int = 1024) -> list[list[int]]:
    """The documents' numbers in groups, so that padding a group to its longest costs little.

    Each group is compiled for, so documents of under half the longest's length are split off only if together they
    would need more than `padding` tokens of it.
    """
    lengths = np.array([len(document) for document in documents])
    order = np.argsort(-lengths, kind="stable")
    lengths, groups = lengths[order], []
    while len(order):
        short = 2 * lengths < lengths[0]
        size = int(short.argmax()) if (lengths[0] - lengths[short]).sum() > padding else len(order)
        groups.append(sorted(order[:size].tolist()))
        order, lengths = order[size:], lengths[size:]
    return groups


def pad(documents: Sequence[Sequence[int]], *, left: bool = False) -> dict[str, np.ndarray]:
    """One row for each document."""
    lengths = np.array([len(document) for document in documents])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if left else mask
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(documents)
    return {"input_ids": tokens, "attention_mask": mask}
