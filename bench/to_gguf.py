"""Writes a Llama or Qwen3 directory as a bfloat16 GGUF, for timing only: it has no tokenizer, and
Llama's query and key rows keep transformers' order."""

import json
import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}


def convert_to_gguf(directory: Path, output: Path) -> None:
    config = json.loads((directory / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", config["hidden_size"] // heads)

    writer = gguf.GGUFWriter(output, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for shard in sorted(directory.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            renamed = names.get_name(name, try_suffixes=(".weight",))
            if renamed is None:
                raise ValueError(f"GGUF has no name for {name}")
            if tensor.dim() == 1:
                writer.add_tensor(renamed, tensor.float().numpy())
            else:
                bits = tensor.bfloat16().view(torch.int16).numpy()
                writer.add_tensor(
                    renamed, bits, raw_dtype=gguf.GGMLQuantizationType.BF16
                )

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert_to_gguf(Path(sys.argv[1]), Path(sys.argv[2]))
