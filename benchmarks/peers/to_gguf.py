"""`to_gguf.py MODEL FILE`: a BERT embedder with mean pooling, for llama.cpp. Its packages come without a converter."""

import sys

import gguf
import transformers

source, file = sys.argv[1:]
model = transformers.AutoModel.from_pretrained(source, add_pooling_layer=False)
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
config = model.config

writer = gguf.GGUFWriter(file, "bert")
writer.add_context_length(config.max_position_embeddings)
writer.add_embedding_length(config.hidden_size)
writer.add_feed_forward_length(config.intermediate_size)
writer.add_block_count(config.num_hidden_layers)
writer.add_head_count(config.num_attention_heads)
writer.add_layer_norm_eps(config.layer_norm_eps)
writer.add_causal_attention(False)
writer.add_pooling_type(gguf.PoolingType.MEAN)

# It marks the start of a word, where WordPiece marks a continuation.
pieces = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
special = set(tokenizer.all_special_tokens)
writer.add_tokenizer_model("bert")
writer.add_token_list([each if each in special else each[2:] if each[:2] == "##" else f"▁{each}" for each in pieces])
writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in pieces])
writer.add_token_type_count(config.type_vocab_size)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
for name, weights in model.state_dict().items():
    writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weights.numpy())
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
