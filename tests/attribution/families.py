"""Tiny models of common families. Each maker gives a model, its losses and a maker of batches."""

import torch
from torch import nn
from truth import needs

from sjlt.attribution import next_token_losses

WORDS, WIDTH = 30, 8
SIZES = {"hidden_size": WIDTH, "intermediate_size": 12, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 2, "vocab_size": WORDS, "max_position_embeddings": 16}


def texts(samples, tokens, padded=True):
    ids = torch.randint(3, WORDS, (samples, tokens))
    mask = torch.ones_like(ids)
    mask[1::2, -2:] = 0
    return {"input_ids": ids} | ({"attention_mask": mask} if padded else {})


def squashed(output):
    return output.sin().flatten(1).sum(1)


def causal(model, padded=True):
    def losses(batch):
        return next_token_losses(model(**batch, use_cache=False).logits, batch["input_ids"])

    return model, losses, lambda samples, tokens: texts(samples, tokens, padded)


def hugging_face(name, config, **options):
    transformers = needs("transformers")
    return getattr(transformers, name)(getattr(transformers, config)(**options))


def llama():
    return causal(hugging_face("LlamaForCausalLM", "LlamaConfig", **SIZES, num_key_value_heads=1))


def gemma():
    options = {"num_key_value_heads": 1, "head_dim": 4}
    return causal(hugging_face("GemmaForCausalLM", "GemmaConfig", **SIZES, **options))


def gpt2():
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": WIDTH, "n_layer": 2, "n_head": 2}
    return causal(hugging_face("GPT2LMHeadModel", "GPT2Config", **sizes), padded=False)


def opt():
    options = {"ffn_dim": 12, "word_embed_proj_dim": 6}
    return causal(hugging_face("OPTForCausalLM", "OPTConfig", **SIZES, **options))


def mixtral():
    options = {"num_key_value_heads": 1, "num_local_experts": 3, "experts_implementation": "eager"}
    return causal(hugging_face("MixtralForCausalLM", "MixtralConfig", **SIZES, **options))


def encoder(model):
    return model, lambda batch: squashed(model(**batch).logits), texts


def bert():
    return encoder(hugging_face("BertForSequenceClassification", "BertConfig", **SIZES))


def _deberta():
    options = {"relative_attention": True, "position_buckets": 4, "share_att_key": True}
    options |= {"pos_att_type": ["p2c", "c2p"], "norm_rel_ebd": "layer_norm"}
    options |= {"position_biased_input": False, "pooler_hidden_size": WIDTH}
    return hugging_face("DebertaV2ForSequenceClassification", "DebertaV2Config", **SIZES, **options)


def deberta():
    return encoder(_deberta())


def _with_lora(model, *targets):
    peft = needs("peft")
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
    return peft.get_peft_model(model, config)


def deberta_lora():
    return encoder(_with_lora(_deberta(), "query_proj"))


def lora():
    return causal(_with_lora(llama()[0], "q_proj", "v_proj", "down_proj"))


def t5(padded=True, **options):
    sizes = {"vocab_size": WORDS, "d_model": WIDTH, "d_kv": 4, "d_ff": 12, "num_layers": 2}
    model = hugging_face("T5ForConditionalGeneration", "T5Config", **sizes, num_heads=2, **options)

    def losses(batch):
        targets = batch["input_ids"].flip(1)
        return squashed(model(**batch, decoder_input_ids=targets, use_cache=False).logits)

    return model, losses, lambda samples, tokens: texts(samples, tokens, padded)


def t5_unpadded():
    return t5(padded=False)


def t5_eager():
    return t5(attn_implementation="eager")


def whisper():
    sizes = {"vocab_size": WORDS, "num_mel_bins": 3, "d_model": WIDTH, "max_source_positions": 5}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 12}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    model = hugging_face("WhisperForConditionalGeneration", "WhisperConfig", **sizes, **tokens)

    def batch(samples, tokens):
        ids = texts(samples, tokens)["input_ids"]
        return {"input_features": torch.randn(samples, 3, 10), "decoder_input_ids": ids}

    return model, lambda batch: squashed(model(**batch).logits), batch


def vision(model):
    def images(samples, tokens):
        return {"pixel_values": torch.randn(samples, 3, 8, 8)}

    return model, lambda batch: squashed(model(**batch).logits), images


def vit():
    options = {"image_size": 8, "patch_size": 4}  # five tokens
    return vision(hugging_face("ViTForImageClassification", "ViTConfig", **SIZES, **options))


def convnext():
    options = {"num_stages": 2, "hidden_sizes": [5, 6], "depths": [1, 1], "patch_size": 2}
    return vision(hugging_face("ConvNextForImageClassification", "ConvNextConfig", **options))


def resnet():
    options = {"embedding_size": 5, "hidden_sizes": [8, 8], "depths": [1, 1]}
    return vision(hugging_face("ResNetForImageClassification", "ResNetConfig", **options))


def sequences(model, losses):
    return model, losses, lambda samples, tokens: {"x": torch.randn(samples, tokens, WIDTH)}


def transformer():
    model = nn.Transformer(WIDTH, 2, 1, 1, 12, batch_first=True)
    return sequences(model, lambda batch: squashed(model(batch["x"], batch["x"].cos())))


def transformer_tokens_first():
    model = nn.Transformer(WIDTH, 2, 1, 1, 12)

    def losses(batch):
        x = batch["x"].transpose(0, 1)
        return squashed(model(x, x.cos()).transpose(0, 1))

    return sequences(model, losses)


def lstm():
    model = nn.ModuleList([nn.LSTM(WIDTH, 4, batch_first=True), nn.Linear(4, 3)])
    return sequences(model, lambda batch: squashed(model[1](model[0](batch["x"])[0])))


def weight_norm():
    first, second = nn.Linear(WIDTH, 6), nn.Linear(6, 3)
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(first), nn.Tanh(), second)
    return sequences(model, lambda batch: squashed(model(batch["x"])))


def _checkpointed(maker, reentrant):
    model, losses, batch = maker()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, losses, batch


def checkpointed():
    return _checkpointed(llama, reentrant=False)


def reentrant():
    return _checkpointed(llama, reentrant=True)


FAST = [llama, gemma, gpt2, opt, bert, t5, t5_unpadded, t5_eager, whisper, vit, convnext, resnet]
FAST += [weight_norm, lora, checkpointed, reentrant, transformer, transformer_tokens_first]
# Their graphs move rows, so that the owners are measured if the loss has a hook.
MEASURED = [mixtral]
FAST += MEASURED
# With a parameter that the warning names.
SLOW = {
    deberta: "rel_embeddings.weight",
    deberta_lora: "query_proj.lora_A",
    lstm: "0.weight_ih_l0",
}


def build(maker, device, dtype=torch.float64):
    """In eval mode, with weights that give every parameter a gradient of some size."""
    model, losses, make_batch = maker()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    for module in model.modules():  # Hugging Face checkpoints only in training mode
        module.training = bool(getattr(module, "gradient_checkpointing", False))
        module.training |= isinstance(module, nn.RNNBase)  # or cuDNN has no backward pass
    model.to(device, dtype)

    def batch(samples, tokens):
        items = make_batch(samples, tokens).items()
        return {key: x.to(device, dtype if x.is_floating_point() else None) for key, x in items}

    return model, losses, batch
