"""Writes packed.safetensors: weights as each format's own library packs them, and as `NAME.expected`, what it unpacks.

Made with compressed-tensors 0.21.0, nvidia-modelopt 0.49.0, autoawq 0.2.9, auto-gptq 0.7.1, transformers 5.27.1 and
gguf 0.19.0.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType

import gguf
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import Inkling2LoopDequantizeExperts
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

torch.manual_seed(0)
torch.set_grad_enabled(False)
tensors = {}


def add(name: str, expected: Tensor, **parts: Tensor) -> None:
    parts["expected"] = expected.float()
    tensors.update({f"{name}.{part}": tensor.contiguous().clone() for part, tensor in parts.items()})


def weights(*shape: int) -> Tensor:
    """Each row, and each 16 of it, has a size of its own."""
    sizes = 2 ** (2 * torch.rand(*shape[:-1], 1) + 2 * torch.rand(*shape[:-1], shape[-1] // 16))
    return torch.randn(shape) * sizes.repeat_interleave(16, -1) / 200


def codes(*shape: int) -> Tensor:
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def alone(module: str) -> ModuleType:
    """The packages' own __init__ files need an older transformers, and their layers do not."""
    package = module.split(".")[0]
    sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    return import_module(module)


def of_transformers() -> None:
    unpack = Fp8Dequantize(None)._dequantize_one
    weight, scales = codes(4, 256), (torch.rand(2, 2) / 1000).bfloat16()
    add("fp8_blocks", unpack(weight, scales, torch.float32), weight=weight, weight_scale_inv=scales)
    weight, scales = codes(3, 4, 64), torch.rand(3, 2, 2) / 1000
    add("fp8_stack", unpack(weight, scales, torch.float32), weight=weight, weight_scale_inv=scales)


def of_deepseek_v4() -> None:
    torch.manual_seed(0)
    unpack = Fp8Dequantize(None)._dequantize_one

    def exponents(*shape: int) -> Tensor:
        return torch.randint(110, 124, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)

    weight, scales = codes(4, 256), exponents(2, 2)
    add("deepseek_fp8", unpack(weight, scales, torch.float32), weight=weight, scale=scales)
    weight, scales = torch.randint(-128, 128, (4, 48), dtype=torch.int8), exponents(4, 3)
    add("deepseek_fp4", unpack(weight, scales, torch.float32), weight=weight, scale=scales)


def of_compressed_tensors(
    name: str, kind: str, shape: tuple[int, int], scales_in: torch.dtype = torch.float32, **settings: object
) -> None:
    weight, settings = weights(*shape), QuantizationArgs(**settings)
    down, across = settings.block_structure or [1, settings.group_size or shape[1]]
    padded = torch.nn.functional.pad(weight, [0, -shape[1] % across, 0, -shape[0] % down])
    tiles = padded.unflatten(1, (-1, across)).unflatten(0, (-1, down))
    parts = {"weight_global_scale": generate_gparam(weight.min(), weight.max())} if "nvfp4" in kind else {}
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), settings, *parts.values())
    parts |= {"weight": weight, "weight_scale": scales.to(scales_in), "weight_zero_point": zeros}
    compressor, scheme = BaseCompressor.get_value_from_registry(kind), QuantizationScheme(targets=[], weights=settings)
    parts = compressor.compress(parts, scheme)
    # With wider scales, it does not round what it returns.
    wider = {"weight_scale": parts["weight_scale"].float()} if scales_in != torch.float32 else {}
    add(name, compressor.decompress(parts | wider, scheme)["weight"], **parts)


def of_modelopt() -> None:
    torch.jit.script = torch.jit._script.script  # It still calls this.
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    packed, scale = FP8QTensor.quantize(weights(4, 64))
    expected = packed.dequantize(torch.float32, scale=scale)
    add("fp8_tensor", expected, weight=packed._quantized_data, weight_scale=scale, input_scale=torch.ones(()))
    packed, scales = MXFP8QTensor.quantize(weights(4, 96))
    add("mxfp8_modelopt", packed.dequantize(scale=scales), weight=packed._quantized_data, weight_scale=scales)
    packed, scales, scale = NVFP4QTensor.quantize(weights(4, 128), 16)
    expected = packed.dequantize(torch.float32, scale=scales, double_scale=scale, block_sizes={-1: 16})
    add("nvfp4_modelopt", expected, weight=packed._quantized_data, weight_scale=scales, weight_scale_2=scale)


def of_awq_and_gptq(suffix: str, rows: int, groups: int, size: int) -> None:
    def layer(zeros: Tensor) -> tuple[torch.nn.Linear, Tensor, Tensor]:
        """The format holds its every weight."""
        scales, linear = (0.001 + torch.rand(rows, groups) / 200).half(), torch.nn.Linear(columns, rows, False).half()
        steps = torch.randint(16, (rows, columns)) - zeros.repeat_interleave(size, 1)
        linear.weight.copy_(steps * scales.repeat_interleave(size, 1))
        return linear, scales, zeros

    columns = groups * size
    gemm, (linear, scales, zeros) = alone("awq.modules.linear.gemm"), layer(torch.randint(4, 12, (rows, groups)))
    packed = gemm.WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T)
    add(
        f"awq{suffix}",
        gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T,
        **packed.state_dict(),
    )
    kinds = {f"gptq{suffix}": torch.randint(4, 12, (rows, groups)), "gptq_symmetric": torch.full((rows, groups), 8)}
    for name, zeros in list(kinds.items())[: 1 if suffix else 2]:
        packed = alone("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear(4, size, columns, rows, bias=False)
        packed.pack(*layer(zeros), None)
        parts = dict(packed.state_dict())
        add(name, packed.float()(torch.eye(columns)).T, **parts)


def of_inkling() -> None:
    """Stacks of three experts."""
    model = torch.nn.ParameterDict({"expected": torch.zeros(())})  # It gives the result its type.
    names = ["weight", "weight_scale", "weight_amax", "weight_outer_scale_denominator"]
    nvfp4 = [torch.randint(256, (3, 2, 64), dtype=torch.uint8), codes(3, 2, 8).abs(), 0.1 + torch.rand(3)]
    mxfp8 = [codes(3, 2, 64), torch.randint(110, 120, (3, 2, 2), dtype=torch.uint8)]
    for name, values in {"nvfp4_inkling": [*nvfp4, torch.tensor([2688.0])], "mxfp8_inkling": mxfp8}.items():
        parts = dict(zip(names, values, strict=False))
        unpacked = Inkling2LoopDequantizeExperts().convert(parts, names, ["expected"], model, "expected")
        add(name, unpacked["expected"], **parts)


def of_gguf() -> None:
    """Stacks of three experts. The test puts them in a GGUF file."""
    blocks, scale = torch.randint(256, (3, 2, 2, 36), dtype=torch.uint8), (1 + torch.rand(3)) / 1e4
    blocks[..., :4] %= 127
    values = torch.from_numpy(gguf.dequantize(blocks.flatten(2).numpy(), gguf.GGMLQuantizationType.NVFP4))
    add("nvfp4_gguf", values * scale.view(3, 1, 1), bytes=blocks, scale=scale)
    weight = codes(3, 2, 64)
    add("fp8_gguf", weight.float() * scale.view(3, 1, 1), bytes=weight.view(torch.uint8), scale=scale)


of_transformers()
of_modelopt()
of_awq_and_gptq("", 32, 2, 32)
of_gguf()
FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
MX = {"group_size": 32, "scale_dtype": torch.uint8}
of_compressed_tensors("fp8_rows", "float-quantized", (4, 64), torch.bfloat16, **FP8, strategy="channel")
of_compressed_tensors("fp8_ragged", "float-quantized", (6, 160), **FP8, strategy="block", block_structure=[4, 128])
of_compressed_tensors("mxfp8", "mxfp8-quantized", (4, 96), **FP8, **MX)
of_compressed_tensors("mxfp4", "mxfp4-pack-quantized", (4, 96), **FP4, **MX)
NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
of_compressed_tensors("nvfp4", "nvfp4-pack-quantized", (4, 128), **FP4, **NV)
of_compressed_tensors("int4_symmetric", "pack-quantized", (4, 128), torch.bfloat16, num_bits=4, group_size=32)
of_compressed_tensors("int4", "pack-quantized", (12, 128), torch.bfloat16, num_bits=4, group_size=64, symmetric=False)
for name, columns, settings in [
    ("int4_symmetric_64", 192, {"group_size": 64}),
    ("int4_symmetric_128", 256, {"group_size": 128}),
    ("int4_symmetric_rows", 96, {"strategy": "channel"}),
    ("int4_128", 256, {"group_size": 128, "symmetric": False}),
    ("int4_rows", 96, {"strategy": "channel", "symmetric": False}),
    ("int4_odd", 96, {"group_size": 32, "symmetric": False}),
]:
    of_compressed_tensors(name, "pack-quantized", (4, columns), torch.bfloat16, num_bits=4, **settings)
of_awq_and_gptq("_128", 32, 2, 128)
of_awq_and_gptq("_rows", 32, 1, 160)
of_inkling()
of_deepseek_v4()
save_file(tensors, Path(__file__).with_name("packed.safetensors"))
