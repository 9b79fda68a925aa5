"""Tiny random language models, their data, and a watch for full logits."""

import contextlib
import re
import types
import warnings

import torch

from helpers import require_module

transformers = require_module("transformers")
#: No other axis has this length.
CLASSES = 263
WORDS = [f"w{number}" for number in range(CLASSES)]
_SIZES = {
    "vocab_size": CLASSES,
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 32),
    **dict.fromkeys(
        ("intermediate_size", "ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim", "moe_intermediate_size"), 48
    ),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_local_experts", "num_experts"), 3),
    **{"head_dim": 16, "rotary_dim": 8, "max_position_embeddings": 64, "shared_expert_intermediate_size": 48},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}


def tiny(kind="llama", seed=0, auto=transformers.AutoModelForCausalLM, **options):
    """A model in training mode, with weights large enough for a wrong scale or cap to show."""
    usual = transformers.CONFIG_MAPPING[kind]()
    sizes = {name: size for name, size in _SIZES.items() if name in usual.to_dict()}
    torch.manual_seed(seed)
    model = auto.from_config(type(usual)(**sizes | options))
    torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.3)
    return model.train()


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, WORDS[3]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


def batch(seed=0, rows=3, length=11):
    tokens = torch.randint(3, CLASSES, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(length) < 2 + seed % 4, -100)}


def step(model, **further):
    """The outputs of a forward pass, and the gradients by name. Dropout draws the same at every call."""
    model.zero_grad()
    torch.manual_seed(1)
    outputs = model(**batch() | further)
    (1.7 * outputs[0]).backward()
    return outputs, {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def assert_alike(ours, theirs, tolerance=2e-5):
    """Tensors by name, each within a share of the largest magnitude of them all."""
    assert ours.keys() == theirs.keys()
    largest = max(one.abs().max().item() for one in theirs.values())
    assert largest > 0
    for name, expected in theirs.items():
        torch.testing.assert_close(
            ours[name], expected, rtol=0, atol=tolerance * largest, msg=lambda m, n=name: f"{n}: {m}"
        )


@contextlib.contextmanager
def watching_logits():
    """Afterwards, ``made`` says whether any of PyTorch's operators was given a matrix of logits."""
    found = types.SimpleNamespace()
    with torch.profiler.profile(record_shapes=True) as profile:
        yield found
    shapes = (shape for event in profile.profiler.kineto_results.events() for shape in event.shapes())
    found.made = any(len(shape) > 1 and shape[-1] == CLASSES for shape in shapes)


def runs(patched, title):
    """How often our code has run in place of something, eagerly and in compiled graphs."""
    found = re.search(rf"replaced {title}[^:]*: ran (\d+) times?(?:, and in (\d+) compiled)?", str(patched))
    assert found, patched
    return int(found[1]) + int(found[2] or 0)


@contextlib.contextmanager
def our_warnings():
    """Afterwards, the list holds the text of each."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(one.message) for one in caught if str(one.message).startswith("tvmops")]
