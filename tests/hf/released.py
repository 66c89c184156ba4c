"""Writes small checkpoints in the released formats, from their descriptions and with none of mixpass's code."""

import json
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Every width is a multiple of 32, but that of the dense layer's down projection.
SIZES = {"q_lora_rank": 32, "v_head_dim": 16, "intermediate_size": 80}


def blockwise(weight, block, largest):
    """A scale for each block, and the same at the weight's shape."""
    rows = [[each.abs().max() / largest for each in band.split(block[1], 1)] for band in weight.split(block[0])]
    scales = torch.tensor(rows)
    return scales, lambda scales: torch.kron(scales.float(), torch.ones(block))[: len(weight), : weight.shape[1]]


def fp8(stem, weight, block=(28, 20), ue8m0=False, scale="weight_scale_inv"):
    scales, spread = blockwise(weight, block, 448)
    scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu) if ue8m0 else scales
    codes = (weight / spread(scales)).to(torch.float8_e4m3fn)
    return {f"{stem}.weight": codes, f"{stem}.{scale}": scales}, codes.float() * spread(scales)


def fp4(stem, weight):
    scales, spread = blockwise(weight, (1, 32), 6)
    scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    codes = ((weight / spread(scales))[..., None] - E2M1).abs().argmin(-1)
    stored = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    return {f"{stem}.weight": stored, f"{stem}.scale": scales}, E2M1[codes] * spread(scales)


def integers(stem, weight, bits=4, group=32, packed=True):
    top = 2 ** (bits - 1)
    scales, spread = blockwise(weight, (1, group or weight.shape[1]), top - 1)
    scales = scales.bfloat16()
    codes = (weight / spread(scales)).round().clamp(-top, top - 1).long()
    words = torch.nn.functional.pad(codes + top, (0, -codes.shape[1] % (32 // bits))).unflatten(1, (-1, 32 // bits))
    stored = {"weight": codes.to(torch.int8)}
    if packed:
        stored = {
            "weight_packed": (words << torch.arange(0, 32, bits)).sum(2).int(),
            "weight_shape": torch.tensor(weight.shape),
        }
    return {f"{stem}.{name}": each for name, each in (stored | {"weight_scale": scales}).items()}, codes * spread(
        scales
    )


def compressed_tensors(bits=4, group=32, **scheme):
    weights = {"type": "int", "num_bits": bits, "symmetric": True, "group_size": group} | scheme
    weights["strategy"] = "group" if group else "channel"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def release(model, folder, pack, quantization_config):
    """`pack(stem, weight)` gives a weight's stored tensors and values, or None. Returns the dequantised twin."""
    twin = folder.with_name(f"{folder.name}-twin")
    model.save_pretrained(twin)
    shutil.copytree(twin, folder)
    packed = {
        name: result
        for name, weight in load_file(folder / "model.safetensors").items()
        if weight.ndim == 2 and name.endswith(".weight") and (result := pack(name.removesuffix(".weight"), weight))
    }

    def store(tensors):
        for name, (stored, _) in packed.items():
            del tensors[name]
            tensors.update(stored)

    edit_tensors(folder, store)
    edit_tensors(twin, lambda tensors: tensors.update({name: values for name, (_, values) in packed.items()}))
    edit_config(folder, quantization_config=quantization_config)
    return getattr(hf, type(model).__name__).from_pretrained(twin)


def projections(pack, **settings):
    return lambda stem, weight: "_proj" in stem and pack(stem, weight, **settings)


def as_v4(stem, weight):
    if ".experts." in stem:
        return fp4(stem, weight)
    wanted = stem.endswith(("wq_a", "wq_b", "wo_a", "wo_b", "attn.wkv")) or "shared_experts" in stem
    return wanted and fp8(stem, weight, (32, 32), ue8m0=True, scale="scale")


FP8 = {"quant_method": "fp8", "weight_block_size": [28, 20]}
RELEASES = {
    "fp8": ("deepseek_v3", projections(fp8), FP8 | {"modules_to_not_convert": ["o_proj"]}),
    "fp4": ("deepseek_v4", as_v4, {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}),
    "int4": ("deepseek_v3", lambda stem, weight: ".experts." in stem and integers(stem, weight), compressed_tensors()),
    "int8": ("deepseek_v3", projections(integers, bits=8, group=16), compressed_tensors(8, 16)),
    "int8 by row": (
        "deepseek_v3",
        projections(integers, bits=8, group=None, packed=False),
        compressed_tensors(8, None),
    ),
}
