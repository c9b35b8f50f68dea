"""Tiny encoder-decoders, and what transformers generates with them."""

import json
import string

import sentencepiece
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import tiny

TEXTS = [*tiny.TEXTS, "a cat", "the meal was not good , we , the film was bad " * 3]
_END = tiny.VOCABULARY.index("[SEP]")
_IDS = {"vocab_size": len(tiny.VOCABULARY), "pad_token_id": 1, "eos_token_id": _END, "decoder_start_token_id": 2}
_LAYERS = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "init_std": 0.5,
}


def _tokenizer():
    return tiny.wordpiece_tokenizer(model_input_names=["input_ids", "attention_mask"], model_max_length=48)


def _seeded(model_class, seed=0, **config):
    torch.manual_seed(seed)
    return model_class(model_class.config_class(**config)).eval()


def _save(folder, model, *processors, **generation):
    model.generation_config.update(**generation, _from_model_config=False)
    for each in (model, *processors):
        each.save_pretrained(folder)
    return folder


def t5_model():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    model = _seeded(transformers.T5ForConditionalGeneration, **sizes, **_IDS, initializer_factor=3.0)
    model.shared.weight.data *= 0.1  # or it would only repeat its last token
    return model


def bart_model(model_class=transformers.BartForConditionalGeneration, **config):
    config = _IDS | _LAYERS | {"max_position_embeddings": 80, "forced_eos_token_id": None} | config
    model = _seeded(model_class, **config)
    if hasattr(model, "final_logits_bias"):  # so that answers end at different lengths
        model.final_logits_bias[0, config["eos_token_id"]] = 2.5
    return model


def t5(folder):
    return _save(folder, t5_model(), _tokenizer())


def bart(folder, **generation):
    settings = {"num_beams": 3, "max_length": 40, "min_length": 4, "no_repeat_ngram_size": 2, "length_penalty": 2.0}
    return _save(folder, bart_model(), _tokenizer(), **settings | {"forced_eos_token_id": _END} | generation)


def marian(folder):
    """As in real ones, the vocabulary has other ids than the two SentencePiece models, and lacks some pieces."""
    folder.mkdir(parents=True)
    pieces = set()
    for name, texts in (("source", TEXTS), ("target", ["der hund war gut", string.ascii_lowercase])):
        with (folder / f"{name}.spm").open("wb") as out:
            options = {"vocab_size": 50, "hard_vocab_limit": False, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts * 9), model_writer=out, **options)
        model = sentencepiece.SentencePieceProcessor(str(folder / f"{name}.spm"))
        pieces |= {model.id_to_piece(number) for number in range(3, len(model))}
    names = ["</s>", "<unk>", ">>fr<<", *sorted(pieces - {"m"}), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({name: number for number, name in enumerate(names)}))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    pad = len(names) - 1
    ids = {"vocab_size": len(names), "pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}
    model = bart_model(transformers.MarianMTModel, **ids, decoder_vocab_size=len(names), scale_embedding=True)
    settings = {"num_beams": 2, "max_length": 80, "bad_words_ids": [[pad]], "renormalize_logits": True}
    return _save(folder, model, transformers.MarianTokenizer(*files, model_max_length=80), **settings)


def trocr(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, initializer_range=0.5)
    decoder = transformers.TrOCRConfig(**_IDS, **_LAYERS, max_position_embeddings=40)
    model = transformers.VisionEncoderDecoderModel(
        transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    )
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return _save(folder, model, processor, _tokenizer(), decoder_start_token_id=2, eos_token_id=_END, pad_token_id=1)


def whisper(folder):
    """Its window is 3 seconds."""
    letters = [*string.ascii_lowercase, "Ġ", ".", ",", "-", "(", "<"]
    letters += sorted(set(ByteLevel.alphabet()) - set(letters))
    special = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startoflm", "startofprev"]
    special = [f"<|{each}|>" for each in (*special, "nospeech", "notimestamps")]
    ids = {piece: number for number, piece in enumerate([*letters, *special])}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=special[1:])
    tokenizer.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(151)])
    end, start = ids["<|endoftext|>"], ids["<|startoftranscript|>"]
    tokens = {"eos_token_id": end, "pad_token_id": end, "bos_token_id": end, "decoder_start_token_id": start}
    sizes = {"vocab_size": len(tokenizer), "max_source_positions": 150, "max_target_positions": 100}
    model = _seeded(
        transformers.WhisperForConditionalGeneration, 5, **_LAYERS, **tokens, **sizes, begin_suppress_tokens=None
    )
    weights = model.proj_out.weight.data  # so that there are words, and ends
    weights[ids["Ġ"]] *= 2
    weights[end] = weights[2].flip(0)
    settings = {
        "no_timestamps_token_id": ids["<|notimestamps|>"],
        "is_multilingual": True,
        "lang_to_id": {each: ids[each] for each in ("<|en|>", "<|de|>")},
        "task_to_id": {each: ids[f"<|{each}|>"] for each in ("translate", "transcribe")},
        "forced_decoder_ids": [[1, None], [2, ids["<|transcribe|>"]]],
        "alignment_heads": [[0, 1], [1, 0]],
        "max_initial_timestamp_index": 25,
    }
    vars(model.generation_config).update(settings)
    unused = [*range(32, end), *range(start, len(ids) - 1), *(len(ids) + x for x in range(151) if x % 25)]
    extractor = transformers.WhisperFeatureExtractor(chunk_length=3)
    return _save(
        folder, model, tokenizer, extractor, max_new_tokens=30, suppress_tokens=unused, begin_suppress_tokens=[end]
    )


def generated(folder, values, **options):
    """For texts or PIL images, one at a time."""
    is_text = isinstance(values[0], str)
    model_class = transformers.AutoModelForSeq2SeqLM if is_text else transformers.VisionEncoderDecoderModel
    model, tokenizer = model_class.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    prepare = tokenizer if is_text else transformers.ViTImageProcessorPil.from_pretrained(folder)
    cut = {"truncation": True} if is_text else {}
    outputs = (model.generate(**prepare(each, return_tensors="pt", **cut), **options)[0] for each in values)
    return [{"text": tokenizer.decode(each, skip_special_tokens=True)} for each in outputs]
