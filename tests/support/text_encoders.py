"""Random Mistral and Qwen3 files that ComfyUI and ComfyUI-GGUF load.

ComfyUI fixes their width, depth and vocabulary, so the files are written with holes: gigabytes long, and tens of
megabytes on disk. Only layer 0 has attention, and every MLP is 32 wide, which ComfyUI accepts because its GGUF and
quantized layers never compare shapes.
"""

import base64
import json
import struct

import gguf
import numpy as np
import torch

from trainer_core.weights.tensor_files import TensorWriter

from .vae import dense

Q = gguf.GGMLQuantizationType
MISTRAL = {"width": 5120, "layers": 30, "vocab": 131072, "live_rows": 2048, "qk_norm": False}
WHOLE_MISTRAL = MISTRAL | {"layers": 40}
QWEN3_4B = {"width": 2560, "layers": 36, "vocab": 151936, "live_rows": 8192, "qk_norm": True}


def tekken_vocab():
    """1000 control tokens, 256 bytes, then letter pairs so that prompts stay short."""
    control = [f"<SPECIAL_{i}>" for i in range(1000)]
    for i, name in {
        0: "<unk>",
        1: "<s>",
        2: "</s>",
        3: "[INST]",
        4: "[/INST]",
        11: "<pad>",
        17: "[SYSTEM_PROMPT]",
        18: "[/SYSTEM_PROMPT]",
    }.items():
        control[i] = name
    letters = b"abcdefghijklmnopqrstuvwxyz"
    pairs = [bytes([a, b]) for a in b" " + letters for b in letters]
    return control, [bytes([i]) for i in range(256)] + pairs


def tekken_json():
    control, pieces = tekken_vocab()
    return json.dumps(
        {
            "config": {"default_vocab_size": 131072, "default_num_special_tokens": len(control)},
            "special_tokens": [{"rank": i, "token_str": s, "is_control": True} for i, s in enumerate(control)],
            "vocab": [{"rank": i, "token_bytes": base64.b64encode(p).decode()} for i, p in enumerate(pieces)],
        }
    ).encode()


def gpt2_spelling(piece):
    """GGUF stores byte-level tokens with unprintable bytes moved to U+0100 and up."""
    hidden = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
    return "".join(chr(256 + hidden.index(b)) if b in hidden else chr(b) for b in piece)


def te_tensors(spec, seed=3):
    """Yield (HF name, GGUF name, shape, values). values: the leading rows, or None for zeros."""
    g, w = torch.Generator().manual_seed(seed), spec["width"]
    yield (
        "model.embed_tokens.weight",
        "token_embd.weight",
        (spec["vocab"], w),
        torch.randn(spec["live_rows"], w, generator=g),
    )
    yield "model.norm.weight", "output_norm.weight", (w,), torch.ones(w)
    for i in range(spec["layers"]):
        parts = [
            ("input_layernorm", "attn_norm", (w,)),
            ("post_attention_layernorm", "ffn_norm", (w,)),
            ("self_attn.q_proj", "attn_q", (4096, w)),
            ("self_attn.k_proj", "attn_k", (1024, w)),
            ("self_attn.v_proj", "attn_v", (1024, w)),
            ("self_attn.o_proj", "attn_output", (w, 4096)),
            ("mlp.gate_proj", "ffn_gate", (32, w)),
            ("mlp.up_proj", "ffn_up", (32, w)),
            ("mlp.down_proj", "ffn_down", (w, 32)),
        ]
        if spec["qk_norm"]:
            parts += [("self_attn.q_norm", "attn_q_norm", (128,)), ("self_attn.k_norm", "attn_k_norm", (128,))]
        for hf, gg, shape in parts:
            if len(shape) == 1:
                values = torch.ones(shape)
            else:
                values = dense(g, *shape) if i == 0 or hf.startswith("mlp") else None
            yield f"model.layers.{i}.{hf}.weight", f"blk.{i}.{gg}.weight", shape, values


def write_with_holes(f, chunks):
    """chunks: (bytes to write, room they occupy). Whatever is not written stays a hole."""
    for data, room in chunks:
        start = f.tell()
        f.write(data)
        f.seek(start + room)
    f.truncate(f.tell())


def write_te_gguf(path, spec, arch):
    out = gguf.GGUFWriter(str(path), arch)
    if arch == "llama":
        control, pieces = tekken_vocab()
        out.add_tokenizer_model("gpt2")
        out.add_token_list(control + [gpt2_spelling(p) for p in pieces])
        out.add_token_types([3] * len(control) + [1] * len(pieces))
    chunks = []
    for _, name, shape, values in te_tensors(spec):
        qtype = Q.F32 if len(shape) == 1 else Q.F16 if name.startswith("token_embd") else Q.Q4_0
        if arch == "llama" and values is not None and name.endswith(("attn_q.weight", "attn_k.weight")):
            # llama.cpp interleaves the two rotary halves of each head; the loader undoes it
            values = values.view(-1, 2, 64, shape[1]).transpose(1, 2).reshape(shape)
        byte_shape = gguf.quants.quant_shape_to_byte_shape(shape, qtype)
        size = int(np.prod(byte_shape))
        out.add_tensor_info(name, byte_shape, np.dtype(np.uint8), size, raw_dtype=qtype)
        data = b"" if values is None else gguf.quants.quantize(values.numpy(), qtype).tobytes()
        chunks.append((data, size + -size % 32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()
    with open(path, "r+b") as f:
        end = f.seek(0, 2)
        f.seek(end + -end % 32)
        write_with_holes(f, chunks)


def write_te_safetensors(path, spec, tekken=None):
    """fp8 with `comfy_quant` markers: that selects the host's shape-blind Linear."""
    header, chunks, offset = {}, [], 0

    def add(name, dtype, itemsize, shape, data):
        nonlocal offset
        size = itemsize * int(np.prod(shape))
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, offset + size]}
        chunks.append((data, size))
        offset += size

    def raw(t):
        return b"" if t is None else t.contiguous().view(torch.uint8).numpy().tobytes()

    marker = b'{"format": "float8_e4m3fn"} '  # padded to keep later tensors 4-byte aligned
    for name, _, shape, values in te_tensors(spec):
        if len(shape) == 1 or "embed_tokens" in name:
            add(name, "BF16", 2, shape, raw(values.bfloat16()))
            continue
        add(name, "F8_E4M3", 1, shape, raw(None if values is None else (values * 256).to(torch.float8_e4m3fn)))
        add(name + "_scale", "F32", 4, (), struct.pack("<f", 1 / 256))
        add(name.removesuffix("weight") + "comfy_quant", "U8", 1, (len(marker),), marker)
    if tekken:
        add("tekken_model", "U8", 1, (len(tekken),), tekken)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as f:
        f.write(struct.pack("<Q", len(text)) + text)
        write_with_holes(f, chunks)


def write_full_size_mistral(path):
    """All 40 layers in bf16: 46 GB of holes, but for the norms and the tokenizer."""
    sizes = {"mlp.gate_proj": (32768, 5120), "mlp.up_proj": (32768, 5120), "mlp.down_proj": (5120, 32768)}
    layout, norms, tekken = {}, [], torch.frombuffer(bytearray(tekken_json()), dtype=torch.uint8)
    for name, _, shape, _ in te_tensors(WHOLE_MISTRAL):
        layout[name] = "BF16", sizes.get(".".join(name.split(".")[3:5]), shape)
        norms += [name] * (len(shape) == 1)
    layout["tekken_model"] = "U8", tuple(tekken.shape)
    with open(path, "wb") as file:
        writer = TensorWriter(file, layout, {})
        for name in norms:
            writer.write(name, torch.ones(5120, dtype=torch.bfloat16))
        writer.write("tekken_model", tekken)
