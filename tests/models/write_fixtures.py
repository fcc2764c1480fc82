"""Writes `fixtures/` from PyTorch transformers, in float32 with eager attention.

Run it as a script where torch and transformers are installed, with the names to write or none for all. The tests need
neither.
Every document runs alone, so that no padding or packing of the oracle's can hide a mistake of ours.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "fixtures"
VOCAB, NEW_TOKENS = 48, 6
SOURCE_LENGTHS, TARGET_LENGTHS = (21, 7, 13), (11, 5, 9)

BERT = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
BERT |= {"max_position_embeddings": 32}
ROBERTA = BERT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
LLAMA = BERT | {"hidden_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 24}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GPT = {"n_embd": 32, "n_inner": 24, "n_layer": 3, "n_head": 2, "n_positions": 32, "bos_token_id": 1}
T5 = {"d_model": 24, "d_kv": 16, "d_ff": 24, "num_layers": 3, "num_decoder_layers": 3, "num_heads": 2}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "decoder_start_token_id": 0}
SWITCH = {"num_experts": 3, "expert_capacity": 3, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
# Two layers, one of them with a window that is shorter than every document.
SMALL = LLAMA | {"num_hidden_layers": 2, "sliding_window": 5}
QWEN = SMALL | {"use_sliding_window": True, "max_window_layers": 1, "rope_theta": 1e6}
GEMMA = SMALL | {"query_pre_attn_scalar": 64}
GEMMA3 = {"sliding_window_pattern": 2, "rope_theta": 900.0, "rope_local_base_freq": 40.0}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
SMALL_BERT = BERT | {"num_hidden_layers": 2}
MODERNBERT = SMALL_BERT | {"local_attention": 6, "global_rope_theta": 900.0, "local_rope_theta": 40.0}
MODERNBERT |= {"pad_token_id": 0, "bos_token_id": 1, "cls_token_id": 1, "sep_token_id": 2}
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)

TINY = {
    "bert": ("BertForSequenceClassification", BERT | {"num_labels": 1}),
    "roberta": ("RobertaForMaskedLM", ROBERTA),
    "xlm-roberta": ("XLMRobertaForSequenceClassification", ROBERTA | {"num_labels": 1}),
    "llama": ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "gpt2": ("GPT2LMHeadModel", GPT | {"scale_attn_by_inverse_layer_idx": True}),
    "bigcode": ("GPTBigCodeForCausalLM", GPT),
    "bigcode-multihead": ("GPTBigCodeForCausalLM", GPT | {"multi_query": False}),
    "bloom": ("BloomForCausalLM", {"hidden_size": 24, "n_layer": 3, "n_head": 3}),
    "t5": ("T5ForConditionalGeneration", T5),
    "t5-gated": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "switch": ("SwitchTransformersForConditionalGeneration", T5 | SWITCH | {"router_bias": True}),
    "mistral": ("MistralForCausalLM", SMALL),
    "qwen2": ("Qwen2ForCausalLM", QWEN | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", QWEN),
    "gemma2": ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 6.0}),
    "gemma3": ("Gemma3ForCausalLM", GEMMA | GEMMA3),
    "mpnet": ("MPNetForMaskedLM", SMALL_BERT),
    "modernbert": ("ModernBertForMaskedLM", MODERNBERT),
    "modernbert-classes": (
        "ModernBertForSequenceClassification",
        MODERNBERT | BIASES | {"num_labels": 3, "classifier_pooling": "mean"},
    ),
    "bert-untied": ("BertForMaskedLM", BERT | {"num_hidden_layers": 1, "tie_word_embeddings": False}),
}
LABELLED = ["qwen3", "t5", "roberta", "mpnet", "modernbert", "modernbert-classes", "bert-untied"]

SENTENCES = ["A cat sleeps on the sofa.", "A kitten is taking a nap on the couch.", "Interest rates rose again."]
PASSAGES = ["Paris is known for its museums.", "Berlin has about 3.7 million inhabitants.", "Berlin is in Germany."]
PROMPTS = ["The capital of France is", "Once upon a time, there was a little"]
TASKS = ["translate English to German: The house is wonderful.", "translate English to French: Thank you."]
# Longer than ModernBERT's window, and than the distances that MPNet tells apart.
LONG = [" ".join(3 * [*SENTENCES, *PASSAGES]), SENTENCES[0]]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": SENTENCES,
    "cross-encoder/ms-marco-MiniLM-L6-v2": [("How many people live in Berlin?", passage) for passage in PASSAGES],
    "FacebookAI/roberta-base": SENTENCES,
    "FacebookAI/xlm-roberta-base": SENTENCES,
    "HuggingFaceTB/SmolLM2-135M-Instruct": PROMPTS,
    "distilbert/distilgpt2": PROMPTS,
    "google-t5/t5-small": TASKS,
    "google/flan-t5-small": TASKS,
    "answerdotai/ModernBERT-base": LONG,
    "sentence-transformers/all-mpnet-base-v2": LONG,
}


def load(name):
    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    return (
        getattr(transformers, architecture).from_pretrained(name, dtype="float32", attn_implementation="eager").eval()
    )


def randomise(model, seed):
    """Scores get a spread of about two, so that a query attends to a few keys. Values are exact in bfloat16."""
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.normal_(float(name.endswith("weight")), 0.2)
        elif "relative_attention_bias" in name:
            weight.data.normal_(0, 1.5)
        else:
            unscaled_query = name.endswith(".q.weight")
            weight.data.normal_(0, 0.08 if unscaled_query else 0.26)
    if model.config.model_type == "qwen2":  # As in the real one, keys have a huge bias where they turn slowest.
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.data.view(-1, 2, 8)[..., 5:].normal_(0, 16)
            layer.self_attn.v_proj.bias.data.normal_(0, 2)
    return model.bfloat16().float().eval()


def documents(model):
    """The arguments of each document."""
    rng = torch.Generator().manual_seed(0)
    calls = [{"input_ids": torch.randint(3, VOCAB, (1, length), generator=rng)} for length in SOURCE_LENGTHS]
    for call, length in zip(calls, TARGET_LENGTHS, strict=True):
        if model.config.is_encoder_decoder:
            call["decoder_input_ids"] = torch.randint(3, VOCAB, (1, length), generator=rng)
        if model.config.model_type == "bert":
            call["input_ids"][0, 0] = 3  # Stands for [CLS].
            call["token_type_ids"] = (torch.arange(call["input_ids"].shape[1]) >= 4).long()[None]
    return calls


def routing_margin(model):
    """How clearly every token prefers its expert. A near tie would be decided by rounding in bfloat16."""
    margins = []
    routers = [module for name, module in model.named_modules() if name.endswith("router.classifier")]
    hooks = [
        x.register_forward_hook(lambda _, __, out: margins.append(-out.topk(2).values.diff().max())) for x in routers
    ]
    with torch.no_grad():
        for call in documents(model):
            model(**call)
    for hook in hooks:
        hook.remove()
    return min(margins)


def forward(model, call):
    """The output that ours returns, each block's output, and a head's scores."""
    states = []
    blocks = [
        x
        for x in model.modules()
        if type(x).__name__.endswith(("Block", "coderLayer", "ertLayer", "ertaLayer", "NetLayer"))
    ]
    hooks = [
        x.register_forward_hook(lambda _, __, y: states.append((y[0] if type(y) is tuple else y)[0])) for x in blocks
    ]
    hidden = []
    hooks.append(model.base_model.register_forward_hook(lambda _, __, y: hidden.append(y[0][0])))
    logits = model(**call)[0][0]
    for hook in hooks:
        hook.remove()
    result = {"output": logits if model.can_generate() else hidden[0]}
    if type(model).__name__.endswith("Classification"):
        result["scores"] = logits
    if type(model).__name__.endswith("MaskedLM"):
        result["token logits"] = logits
    return result | {f"block {i}": x for i, x in enumerate(states)}


def objective(model, calls, results):
    """The next-token loss, or for an encoder a sum that weighs every feature differently."""
    if not model.can_generate():
        hidden = torch.cat([result["output"] for result in results])
        return (hidden * torch.arange(hidden.numel()).cos().view_as(hidden)).sum()
    labels = torch.cat([call.get("decoder_input_ids", call["input_ids"])[0, 1:] for call in calls])
    return torch.nn.functional.cross_entropy(torch.cat([result["output"][:-1] for result in results]), labels)


def labelled_loss(model, calls):
    """transformers' own loss over a third of the tokens, or over a class for each document."""
    losses, counts, labels = [], [], []
    for i, call in enumerate(calls):
        tokens = call.get("decoder_input_ids", call["input_ids"])
        if type(model).__name__.endswith("Classification"):
            label = torch.tensor([i])
        else:
            label = torch.where(torch.arange(tokens.shape[1]) % 3 == 2, tokens.flip(1), -100)
        losses.append(model(**call, labels=label).loss)
        counts.append((label >= 0).sum())
        labels.append(label.ravel())
    return {"labelled loss": sum(map(torch.mul, losses, counts)) / sum(counts), "labels": torch.cat(labels)}


def generate(model, call, **search):
    """Without a cache, under which transformers forgets how full Switch's experts are."""
    prompt = call["input_ids"]
    search = {"max_new_tokens": NEW_TOKENS, "use_cache": False, "do_sample": False, "pad_token_id": 0} | search
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **search)[0].tolist()
    new = tokens[1 if model.config.is_encoder_decoder else prompt.shape[1] :]
    return new + [-1] * (NEW_TOKENS - len(new))


def searches(model, calls):
    endless = [generate(model, call, eos_token_id=VOCAB) for call in calls]
    early = [generate(model, call, eos_token_id=VOCAB, num_beams=5, max_new_tokens=3)[:3] for call in calls]
    # An end token that does turn up, so that rows and beams end at different steps.
    end = endless[0][3]
    kinds = {"greedy": {}, "beams": {"num_beams": 5, "early_stopping": "never"}}
    kinds["short beams"] = kinds["beams"] | {"length_penalty": 0.0}
    found = {name: [generate(model, call, eos_token_id=end, **kind) for call in calls] for name, kind in kinds.items()}
    return {
        name: torch.tensor(x)
        for name, x in (found | {"end": [end], "endless": endless, "three-step beams": early}).items()
    }


def write_checkpoint(name, architecture, settings):
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(vocab_size=VOCAB, eos_token_id=2, **settings))
    if name == "t5-gated":  # transformers ties this head unless a checkpoint gives it values of its own.
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
    seed = max(range(300), key=lambda seed: routing_margin(randomise(model, seed))) if name == "switch" else 0
    randomise(model, seed).bfloat16().save_pretrained(
        FOLDER / name, max_shard_size="20KB" if name == "llama" else "1GB"
    )


def write_expected(name):
    model = load(FOLDER / name)
    calls = documents(model)
    results = [forward(model, call) for call in calls]
    value = objective(model, calls, results)
    value.backward()
    expected = {key: torch.cat([result[key] for result in results]) for key in results[0]} | {"objective": value}
    expected |= searches(model, calls) if model.can_generate() else {}
    expected |= labelled_loss(model, calls) if name in LABELLED else {}
    save_file({key: x.detach() for key, x in expected.items()}, FOLDER / name / "expected.safetensors")
    gradients = {key: torch.zeros_like(x) if x.grad is None else x.grad for key, x in model.named_parameters()}
    save_file(gradients, FOLDER / name / "gradients.safetensors")
    (FOLDER / name / "documents.json").write_text(json.dumps(as_lists(calls)) + "\n")

    attentions = [
        x for key, layers in model(**calls[0], output_attentions=True).items() if "attentions" in key for x in layers
    ]
    sharpness = torch.cat([x[..., -1, :].amax(-1).ravel() * x.shape[-1] for x in attentions]).mean()
    print(f"{name}: a last query's largest weight is {sharpness:.1f} times the uniform one")
    assert sharpness > 3


def as_lists(calls):
    return {key: [call[key][0].tolist() for call in calls] for key in calls[0]}


@torch.no_grad()
def real_values(name, texts):
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    encodings = [tokenizer(*([x] if isinstance(x, str) else x), return_tensors="pt") for x in texts]
    calls = [{key: x for key, x in encoding.items() if key != "attention_mask"} for encoding in encodings]
    values = {"texts": texts}
    if model.can_generate():
        values["greedy"] = [generate(model, call) for call in calls]
    if tokenizer.chat_template:
        chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        answer = [token for token in generate(model, {"input_ids": chat}, max_new_tokens=12) if token >= 0]
        values["chat"] = {
            "messages": CHAT,
            "tokens": chat[0],
            "answer": tokenizer.decode(answer, skip_special_tokens=True),
        }
    if model.config.is_encoder_decoder:
        for call, tokens in zip(calls, values["greedy"], strict=True):
            call["decoder_input_ids"] = torch.tensor([[0, *(token for token in tokens if token >= 0)]])
    results = [forward(model, call) for call in calls]
    output = torch.cat([result["output"] for result in results])
    columns = list(range(0, output.shape[1], output.shape[1] // 12))
    values |= {"documents": as_lists(calls), "columns": columns, "output": output[:, columns]}
    if "scores" in results[0]:
        values["scores"] = torch.cat([result["scores"] for result in results])
    elif not model.can_generate():
        means = torch.stack([result["output"].mean(0) for result in results])
        values["embeddings"] = torch.nn.functional.normalize(means)[:, columns]
    return values


@torch.no_grad()
def write_saved_logits():
    """What transformers makes of the folder that `python -m models train --output` once saved."""
    folder, text = FOLDER.parent / "saved/release-0.1", "The `if` statement</s> é"
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    save_file({"tokens": tokens, "logits": load(folder)(tokens).logits[:, -4:].clone()}, f"{folder}.safetensors")


def main(names):
    real = json.loads((FOLDER / "real.json").read_text())
    for name in names or [*TINY, *REAL, "saved"]:
        if name in TINY:
            shutil.rmtree(FOLDER / name, ignore_errors=True)
            write_checkpoint(name, *TINY[name])
            write_expected(name)
        elif name == "saved":
            write_saved_logits()
        else:
            real[name] = real_values(name, REAL[name])
    lines = [f"{json.dumps(name)}: {json.dumps(values, default=torch.Tensor.tolist)}" for name, values in real.items()]
    (FOLDER / "real.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
