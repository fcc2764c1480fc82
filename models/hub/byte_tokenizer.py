"""The tokenizer of a model that was trained on `text.byte_tokens`."""

import json

from .. import text


def files() -> dict[str, bytes]:
    """In the form that every release of `tokenizers` reads."""
    [start] = text.byte_tokens("")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    opening, first, second = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        *({"Sequence": {"id": x, "type_id": 0}} for x in "AB"),
    )
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": start}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": start, "content": "<s>", "special": True, **flags}],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [opening, first],
            "pair": [opening, first, opening, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [start], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    return {"tokenizer.json": json.dumps(tokenizer).encode(), "tokenizer_config.json": json.dumps(settings).encode()}
