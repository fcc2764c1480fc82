"""Writes `fixtures/` from PyTorch transformers, in float32 with eager attention.

Run it as a script where torch and transformers are installed. The tests need neither.
Every document runs alone, so that no padding or packing of the oracle's can hide a mistake of ours.
"""

import json
import shutil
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
}

SENTENCES = ["A cat sleeps on the sofa.", "A kitten is taking a nap on the couch.", "Interest rates rose again."]
PASSAGES = ["Paris is known for its museums.", "Berlin has about 3.7 million inhabitants.", "Berlin is in Germany."]
PROMPTS = ["The capital of France is", "Once upon a time, there was a little"]
TASKS = ["translate English to German: The house is wonderful.", "translate English to French: Thank you."]
REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": SENTENCES,
    "cross-encoder/ms-marco-MiniLM-L6-v2": [("How many people live in Berlin?", passage) for passage in PASSAGES],
    "FacebookAI/roberta-base": SENTENCES,
    "FacebookAI/xlm-roberta-base": SENTENCES,
    "HuggingFaceTB/SmolLM2-135M-Instruct": PROMPTS,
    "distilbert/distilgpt2": PROMPTS,
    "google-t5/t5-small": TASKS,
    "google/flan-t5-small": TASKS,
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
        x for x in model.modules() if type(x).__name__.endswith(("Block", "DecoderLayer", "ertLayer", "ertaLayer"))
    ]
    hooks = [
        x.register_forward_hook(lambda _, __, y: states.append((y[0] if type(y) is tuple else y)[0])) for x in blocks
    ]
    logits = model(**call)[0][0]
    for hook in hooks:
        hook.remove()
    result = {"output": logits if model.can_generate() else states[-1]}
    if type(model).__name__.endswith("Classification"):
        result["scores"] = logits
    return result | {f"block {i}": x for i, x in enumerate(states)}


def objective(model, calls, results):
    """The next-token loss, or for an encoder a sum that weighs every feature differently."""
    if not model.can_generate():
        hidden = torch.cat([result["output"] for result in results])
        return (hidden * torch.arange(hidden.numel()).cos().view_as(hidden)).sum()
    labels = torch.cat([call.get("decoder_input_ids", call["input_ids"])[0, 1:] for call in calls])
    return torch.nn.functional.cross_entropy(torch.cat([result["output"][:-1] for result in results]), labels)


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


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, (architecture, settings) in TINY.items():
        write_checkpoint(name, architecture, settings)
        write_expected(name)
    lines = [
        f"{json.dumps(name)}: {json.dumps(real_values(name, texts), default=torch.Tensor.tolist)}"
        for name, texts in REAL.items()
    ]
    (FOLDER / "real.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
