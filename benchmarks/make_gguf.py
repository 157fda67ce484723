"""Writes a Llama model as a Q8_0 or Q4_0 GGUF file, for benchmarks/llm.py to time in llama.cpp.

    python benchmarks/make_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf [--type Q4_0]

The file has no tokenizer, so it is good for timing only. Its embedding and head are always Q8_0.
"""

import argparse

import gguf

from pumice.llm.folder import open_folder
from pumice.nn.decoder import EMBEDDING, HEAD

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def describe(writer, config):
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("--type", choices=["Q8_0", "Q4_0"], default="Q8_0")
    options = parser.parse_args()
    folder = open_folder(options.model)
    config = folder.config
    writer = gguf.GGUFWriter(options.output, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{options.type}"])
    describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name, shape in config.tensors.shapes.items():
        if name == HEAD and config.tied_head:
            continue
        full_name = name if name == HEAD else f"model.{name}"
        gguf_name = names.get_name(full_name, try_suffixes=(".weight", ".bias"))
        tensor = folder.checkpoint.float32(name)
        if len(shape) == 2:
            kind = Q8_0 if name in (EMBEDDING, HEAD) else gguf.GGMLQuantizationType[options.type]
            writer.add_tensor(gguf_name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(gguf_name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
