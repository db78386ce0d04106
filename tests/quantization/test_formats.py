import json
from contextlib import suppress

import pytest
import torch

from tilewise.contract import Checkpoint, CheckpointError
from tilewise.runner.quantization.files import format_of
from tilewise.runner.quantization.settings import quantization_settings
from tilewise.runner.weight_files import WeightFiles

from .library_layers import SCHEMES, golden, opened


def assert_as_the_library(files, tensors):
    assert set(files) == {f"{layer}.{kind}" for layer in range(5) for kind in ("weight", "product")}
    for layer in range(5):
        weight = files[f"{layer}.weight"].double()
        probe = torch.arange(2 * weight.shape[1]).double().square().cos().view(-1, 2)
        torch.testing.assert_close((weight @ probe).float(), tensors[f"{layer}.product"], atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_is_read_as_its_library_dequantizes_it(scheme):
    settings, tensors = golden(scheme)
    assert_as_the_library(opened(settings, tensors), tensors)


def test_the_second_version_of_gptq_stores_zeros_as_they_are_and_group_indices_may_be_absent():
    settings, tensors = golden("gptq")
    tensors = {k: v + 0x11111111 if "qzeros" in k else v for k, v in tensors.items() if "g_idx" not in k}
    assert_as_the_library(opened(settings | {"checkpoint_format": "gptq_v2"}, tensors), tensors)


@pytest.mark.parametrize(("scheme", "bits"), [("gptq", 4), ("gptq-8-bit", 8)])
def test_a_gptq_zero_of_nought_leaves_its_neighbours_as_they_were(scheme, bits):
    """GPTQModel makes the first version from the second by one subtraction from each word."""
    settings, tensors = golden(scheme)
    zeros = torch.full_like(tensors["0.qzeros"], 5 << bits)
    first = opened(settings, tensors | {"0.qzeros": zeros - sum(1 << at for at in range(0, 32, bits))})
    second = opened(settings | {"checkpoint_format": "gptq_v2"}, tensors | {"0.qzeros": zeros})
    assert first["0.weight"].equal(second["0.weight"])


@pytest.mark.parametrize(
    "name", ["0.activation_scale", "0.output_scale", "attn.prob_output_scale", "attn.k_zero_point"]
)
def test_scales_for_activations_and_the_kv_cache_are_passed_over(name):
    settings, tensors = golden("fp8-static")
    assert_as_the_library(opened(settings, tensors | {name: torch.ones(())}), tensors)


def test_the_fp8_method_names_its_block_scales_otherwise():
    tensors = {name.replace("_scale", "_scale_inv"): tensor for name, tensor in golden("fp8-block")[1].items()}
    assert_as_the_library(opened({"quant_method": "fp8", "weight_block_size": [16, 16]}, tensors), tensors)


def test_a_last_block_may_be_short():
    tensors = {"a.weight": torch.ones(5, 5).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.eye(2)}
    weight = opened({"quant_method": "fp8", "weight_block_size": [4, 4]}, tensors)["a.weight"]
    assert weight.equal(torch.block_diag(torch.ones(4, 4), torch.ones(1, 1)))


def test_compressed_tensors_may_assign_columns_to_groups_in_any_order():
    settings, tensors = golden("w4a16")
    swapped = {"0.weight_scale": tensors["0.weight_scale"].flip(1), "0.weight_g_idx": 1 - torch.arange(32) // 16}
    assert_as_the_library(opened(settings, tensors | swapped | {"1.weight_g_idx": torch.full((32,), -1)}), tensors)


def test_inputs_are_rounded_only_where_the_checkpoint_quantizes_them():
    rounded = [scheme for scheme in SCHEMES if opened(*golden(scheme)).matrix("0.weight").round_inputs]
    assert rounded == ["fp8-block", "fp8-dynamic", "fp8-static", "w8a8"]


def compressed(weights=None, **settings):
    scheme = {"weights": {"num_bits": 4, "type": "int", "strategy": "group"} | (weights or {})}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": scheme}} | settings


def test_four_bit_weights_that_are_stored_in_bytes_do_not_round_their_inputs():
    settings = compressed({"strategy": "channel"}, format="int-quantized")
    assert not opened(settings, golden("w8a8")[1]).matrix("0.weight").round_inputs


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "hqq"}, "quantized by hqq, but Tilewise supports compressed-tensors, fp8, awq"),
        ({"quant_method": "awq", "version": "GEMV"}, "version='gemv'"),
        ({"quant_method": "awq", "w_bit": 3}, "bits=3"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3, but Tilewise supports 4 or 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        (compressed(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (compressed({"num_bits": 3}), "int3"),
        (compressed({"strategy": "tensor_group"}), "tensor_group"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": "hadamard"}}), "transform_config"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(settings, cause):
    with pytest.raises(CheckpointError, match=cause):
        format_of(settings)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_tensor_that_is_cut_short_never_passes_for_a_whole_layer(scheme):
    settings, tensors = golden(scheme)
    for name in opened(settings, tensors).quantized["4.weight"].values():
        files = opened(settings, tensors | {name: tensors[name][: len(tensors[name]) // 2]})
        with suppress(CheckpointError):  # the loader reports a wrong shape
            assert files.matrix("4.weight").shape != (32, 64), name


def test_missing_tensors_and_group_indices_out_of_range_are_reported():
    settings, tensors = golden("gptq")
    with pytest.raises(CheckpointError, match="group indices of 0 go beyond its 2 groups"):
        opened(settings, tensors | {"0.g_idx": tensors["0.g_idx"] + 1}).matrix("0.weight")
    del tensors["0.qzeros"]
    with pytest.raises(CheckpointError, match=r"0\.qzeros is missing"):
        opened(settings, tensors).matrix("0.weight")


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_pickled_file_that_is_cut_short_is_named(tmp_path, kept):
    """LMDeploy's AWQ checkpoints come in such files."""
    torch.save(golden("awq")[1], file := tmp_path / "pytorch_model.bin")
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin does not load"):
        WeightFiles([file])


def checkpoint(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return Checkpoint.open(folder)


AWQ = {"quantization_config": {"quant_method": "AWQ"}}


@pytest.mark.parametrize(
    ("files", "method"),
    [
        ({"config.json": AWQ}, "awq"),
        ({"config.json": {"llm_config": AWQ}}, "awq"),
        ({"config.json": {"quantization_config": None, "text_config": AWQ}}, "awq"),
        ({"params.json": AWQ}, "awq"),
        ({"config.json": {"quantization_config": {"load_in_4bit": True}}}, "bitsandbytes"),
        ({"config.json": {"quantization": {"bits": 4}}}, "{'bits': 4}"),
        ({"quantize_config.json": {"bits": 4}}, "gptq"),
        ({"quant_config.json": {"w_bit": 4}}, "awq"),
        ({"config.json": {"text_config": None}}, None),
    ],
)
def test_the_method_is_found_wherever_checkpoints_keep_it(tmp_path, files, method):
    assert quantization_settings(checkpoint(tmp_path, files), None).get("quant_method") == method


def test_the_option_may_name_the_checkpoints_own_method_and_no_other(tmp_path):
    with pytest.raises(ValueError, match="is not quantized, and only 'int8'"):
        quantization_settings(checkpoint(tmp_path, {}), "awq")
    own = checkpoint(tmp_path, {"config.json": AWQ})
    for name in ("awq", "AWQ", "awq_marlin"):
        assert quantization_settings(own, name) == {"quant_method": "awq"}
    for name in ("gptq", "int8"):
        with pytest.raises(ValueError, match=f"quantization='{name}', but .* is quantized by awq"):
            quantization_settings(own, name)
