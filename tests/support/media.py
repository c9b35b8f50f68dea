"""Tiny models of images and sound, and sound files."""

import io
import json
import string

import av
import numpy as np
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from ortserve.builder.sample_media import babble
from tests.support import tiny

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PETS = {"id2label": dict(enumerate(["cat", "dog", "<b>"]))}
_WAVEFORM = _TOWER | {
    "conv_dim": (8, 8, 8),
    "conv_stride": (10, 8, 4),
    "conv_kernel": (10, 8, 4),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "initializer_range": 0.3,
}
_DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}


def _save(folder, model_class, processor, noise=0.1, **config):
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**config))
    for weights in model.parameters():  # many heads start at zero, or too near it for a wrong pixel to show
        weights.data += torch.randn_like(weights) * noise
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def backbone(folder):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size={"height": 28, "width": 28})
    return _save(folder, transformers.Dinov2Model, processor, **_TOWER, image_size=70)


def clip(folder):
    letters = [*string.ascii_lowercase, *(f"{each}</w>" for each in string.ascii_lowercase)]
    vocabulary = {piece: index for index, piece in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77).save_pretrained(folder)
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    text = _TOWER | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    vision = _TOWER | {"image_size": 32, "patch_size": 8}
    return _save(folder, transformers.CLIPModel, processor, text_config=text, vision_config=vision, projection_dim=8)


def siglip(folder):
    folder.mkdir(parents=True)
    with (folder / "spiece.model").open("wb") as out:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*tiny.TEXTS, "this photo <unk> of", string.ascii_lowercase] * 9),
            model_writer=out,
            vocab_size=60,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"), model_input_names=["input_ids"])
    tokenizer.save_pretrained(folder)
    processor = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    text = _TOWER | {"vocab_size": 60, "bos_token_id": 1, "eos_token_id": 2}
    vision = _TOWER | {"image_size": 32, "patch_size": 8}
    return _save(folder, transformers.SiglipModel, processor, text_config=text, vision_config=vision)


def detr(folder, **sizes):
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    processor = transformers.DetrImageProcessorPil(**sizes or {"size": {"shortest_edge": 64, "longest_edge": 110}})
    return _save(
        folder, transformers.DetrForObjectDetection, processor, backbone_config=resnet, num_queries=6, **_DETR, **_PETS
    )


def padded_detr(folder):
    return detr(folder, size={"max_height": 64, "max_width": 80}, do_pad=True, pad_size={"height": 64, "width": 80})


def efficientnet(folder):
    processor = transformers.EfficientNetImageProcessorPil(size={"height": 32, "width": 32})
    blocks = {"kernel_sizes": [3], "in_channels": [32], "out_channels": [16], "strides": [1], "expand_ratios": [1]}
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "num_block_repeats": [1]}
    return _save(folder, transformers.EfficientNetForImageClassification, processor, 0.2, **blocks, **sizes, **_PETS)


def segformer(folder):
    processor = transformers.SegformerImageProcessorPil(size={"height": 64, "width": 64})
    blocks = {
        "num_encoder_blocks": 2,
        "depths": [1, 1],
        "sr_ratios": [2, 1],
        "hidden_sizes": [8, 16],
        "strides": [4, 2],
    }
    sizes = {"patch_sizes": [7, 3], "num_attention_heads": [1, 2], "mlp_ratios": [1, 1], "decoder_hidden_size": 16}
    return _save(folder, transformers.SegformerForSemanticSegmentation, processor, 0.3, **blocks, **sizes, **_PETS)


def yolos(folder):
    processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 96, "longest_edge": 160})
    sizes = _TOWER | {"image_size": [64, 96], "num_detection_tokens": 6, "num_hidden_layers": 2}
    return _save(folder, transformers.YolosForObjectDetection, processor, **sizes, **_PETS)


def rt_detr(folder):
    resnet = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    processor = transformers.RTDetrImageProcessorPil(size={"height": 64, "width": 64})
    widths = {"encoder_hidden_dim": 32, "encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
    model_class = transformers.RTDetrForObjectDetection
    return _save(
        folder, model_class, processor, 0.25, backbone_config=resnet, num_queries=6, **_DETR, **widths, **_PETS
    )


def _save_letters(folder):
    folder.mkdir(parents=True, exist_ok=True)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE'"]
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    return {"vocab_size": len(letters)}


def transcriber(folder, **config):
    extractor = transformers.Wav2Vec2FeatureExtractor()
    return _save(folder, transformers.Wav2Vec2ForCTC, extractor, **_WAVEFORM | config, **_save_letters(folder))


def w2v_bert(folder):
    sizes = _TOWER | _save_letters(folder) | {"add_adapter": True, "output_hidden_size": 16}
    return _save(folder, transformers.Wav2Vec2BertForCTC, transformers.SeamlessM4TFeatureExtractor(), 0.3, **sizes)


def parakeet(folder):
    pieces = ["<unk>", "▁a", "▁the", "▁", "s", "ing", "t", "<pad>"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Metaspace()
    transformers.ParakeetTokenizer(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    sizes = {
        "encoder_config": _TOWER | {"subsampling_conv_channels": 4, "initializer_range": 0.3},
        "vocab_size": 8,
        "pad_token_id": 7,
    }
    return _save(folder, transformers.ParakeetForCTC, transformers.ParakeetFeatureExtractor(), 0.02, **sizes)


def sound_classifier(folder):
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    return _save(folder, transformers.HubertForSequenceClassification, extractor, **_WAVEFORM, **_PETS)


def speech(seconds, seed=0, rate=16_000):
    """As a file of 16 bits holds it."""
    return (babble(seconds, rate, seed) * 32767).astype(np.int16) / np.float32(32768)


def sound_file(samples, container="wav", codec="pcm_s16le", rate=16_000, layout="mono"):
    with av.open(file := io.BytesIO(), "w", container) as out:
        stream = out.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (stream.layout.nb_channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        out.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
