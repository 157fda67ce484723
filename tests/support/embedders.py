"""Tiny random embedders and rerankers, saved by sentence-transformers."""

import string

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from support.models import _transformers, edit_json, random_weights, save_tiny_model

SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
_LETTERS = string.ascii_letters + string.digits
_PIECES = [*SPECIAL, *_LETTERS, *string.punctuation, *(f"##{x}" for x in _LETTERS)]
SIZES = {
    "vocab_size": len(_PIECES),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 600,
    "pad_token_id": 1,
}


def peer():
    _transformers()
    return pytest.importorskip("sentence_transformers")


def save_encoder(folder, model_type="bert", head="AutoModel", **config):
    """A plain transformers folder. Its tokenizer makes a token of each character."""
    transformers, is_bert = _transformers(), model_type == "bert"
    config = SIZES | {"type_vocab_size": 1 + is_bert} | config
    config = transformers.AutoConfig.for_model(model_type, **config)
    model = random_weights(getattr(transformers, head).from_config(config))
    for name, tensor in model.named_parameters():
        tensor.data += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    vocabulary = {piece: id for id, piece in enumerate(_PIECES)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] " + ("$B:1 [SEP]:1" if is_bert else "[SEP] $B [SEP]"),
        special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
    )
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), SPECIAL, strict=True))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * is_bert]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=inputs, model_max_length=598, **names
    ).save_pretrained(folder)
    return folder


def save_embedder(folder, model_type="bert", pooling="mean", dense=0, pools_prompt=True, **model):
    """With `dense`, a layer of that width follows the pooling. The vectors are normalised."""
    library = peer()
    from sentence_transformers.sentence_transformer import modules

    plain = folder.with_name(f"{folder.name}-plain")
    if model_type == "qwen3":
        save_tiny_model(plain, model_type)
        edit_json(plain / "tokenizer_config.json", drop=["chat_template"], pad_token="</s>")
    else:
        save_encoder(plain, model_type)
    steps = [modules.Transformer(str(plain)), modules.Pooling(64, pooling, pools_prompt)]
    if dense:
        steps.append(modules.Dense(steps[-1].get_embedding_dimension(), dense))
    whole = library.SentenceTransformer(
        modules=[*steps, modules.Normalize()], device="cpu", **model
    )
    whole.save(str(folder), create_model_card=False)
    return folder


def save_reranker(folder, model_type="bert"):
    return save_encoder(folder, model_type, "AutoModelForSequenceClassification", num_labels=1)
