"""`layers="auto"` on tiny versions of published architectures."""

import math
import re

import pytest
import timm
import torch
import transformers

import schuss
from schuss.groups import clean_name, infer_roles, split_module

TEXT = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "max_position_embeddings": 8,
}
DECODER = {**TEXT, "num_key_value_heads": 2}
IMAGE = {**TEXT, "image_size": 8, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 8, 16], "depths": [1, 2, 1]}

# class: (config, pattern of a block's prefix, pattern of layer 0, pattern of the top layer)
MODELS = {
    "BertForMaskedLM": (TEXT, r".*layer\.\d+", "bert.embeddings", "cls"),
    "GPT2LMHeadModel": (TEXT, r".*h\.\d+", r".*\.w[tp]e", ".*ln_f"),
    "LlamaForCausalLM": (DECODER, r".*layers\.\d+", "model.embed", "model.norm|lm_head"),
    "OPTForCausalLM": (
        {**TEXT, "ffn_dim": 16, "word_embed_proj_dim": 4},
        r".*layers\.\d+",
        "model.decoder.(embed|project_in)",
        "model.decoder.(final_layer_norm|project_out)",
    ),
    "T5ForConditionalGeneration": (
        {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 3, "num_heads": 2},
        r".*block\.\d+",
        "shared",
        r"\w+.final_layer_norm",
    ),
    "CLIPModel": (
        {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 4},
        r".*layers\.\d+",
        r"\w+.(embeddings|pre_layrnorm)",
        r"logit_scale|\w+_projection|\w+.(final_layer_norm|post_layernorm)",
    ),
    "ViTForImageClassification": (
        IMAGE,
        r".*layers?\.\d+",
        "vit.embeddings",
        "vit.layernorm|classifier",
    ),
    "SwinForImageClassification": (
        {"embed_dim": 4, "depths": [1, 2, 1], "num_heads": [1, 1, 1]},
        r".*blocks\.\d+",
        "swin.embeddings",
        "swin.layernorm|classifier",
    ),
    "ResNetForImageClassification": (
        {**STAGES, "embedding_size": 4},
        r".*layers\.\d+",
        "resnet.embedder",
        "classifier",
    ),
    "ConvNextV2ForImageClassification": (
        {**STAGES, "num_stages": 3},
        r".*\.layers\.\d+",
        "convnextv2.embeddings",
        "convnextv2.layernorm|classifier",
    ),
    "MixtralForCausalLM": (
        {**DECODER, "num_local_experts": 4},
        r".*layers\.\d+",
        "model.embed",
        "model.norm|lm_head",
    ),
    "JambaForCausalLM": (
        {**DECODER, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
        r".*layers\.\d+",
        "model.embed",
        "model.final_layernorm|lm_head",
    ),
    "MobileBertModel": (
        {**TEXT, "embedding_size": 4, "intra_bottleneck_size": 4},
        r".*layer\.\d+",
        "embeddings",
        "pooler",
    ),
    "MPNetModel": (TEXT, r".*layer\.\d+", "embeddings|encoder.relative_attention", "pooler"),
    "Dinov2WithRegistersModel": (IMAGE, r".*layers?\.\d+", "embeddings", "layernorm"),
}


def build_model(name):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**MODELS[name][0]))


def measure_depths(model):
    """Return each parameter's distance from the top layer, measured from one SGD step."""
    optimizer = schuss.SGD(model, lr=1.0, layer_decay=0.5)
    for param in model.parameters():
        param.detach().zero_()
        param.grad = torch.ones_like(param)
    optimizer.step()
    return {name: -math.log2(-p.detach().mean()) for name, p in model.named_parameters()}


def compute_expected_depths(model, block_pattern, stem_pattern, head_pattern):
    """Count each tower's blocks by name. A module between two blocks joins the later one."""
    names = [name for name, _ in model.named_parameters()]
    has_towers = isinstance(model, transformers.CLIPModel | transformers.T5ForConditionalGeneration)
    blocks_by_tower = {}
    expected = {}
    for name in reversed(names):
        tower_blocks = blocks_by_tower.setdefault(
            name.partition(".")[0] if has_towers else "", set()
        )
        if match := re.match(block_pattern, name):
            tower_blocks.add(match[0])
        expected[name] = 0 if re.match(head_pattern, name) else len(tower_blocks)
    block_count = max(map(len, blocks_by_tower.values()))
    assert block_count >= 3
    return expected | {name: block_count + 1 for name in names if re.match(stem_pattern, name)}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_layer_depths_match_block_names(name):
    model = build_model(name)
    assert measure_depths(model) == pytest.approx(compute_expected_depths(model, *MODELS[name][1:]))


def test_embeddings_registered_after_the_blocks_are_layer_0():
    config = transformers.DebertaV2Config(**TEXT, relative_attention=True)
    assert measure_depths(transformers.DebertaV2Model(config))["encoder.rel_embeddings.weight"] == 4


def test_relative_position_norm_joins_first_block():
    config = transformers.DebertaV2Config(
        **TEXT, relative_attention=True, norm_rel_ebd="layer_norm"
    )
    assert measure_depths(transformers.DebertaV2Model(config))["encoder.LayerNorm.weight"] == 3


@pytest.mark.parametrize(
    ("name", "block_count"),
    [
        ("resnet18", 8),
        ("vit_tiny_patch16_224", 12),
        ("vit_tiny_r_s16_p8_224", 12),
        ("convnext_atto", 12),
        ("efficientnet_b0", 16),
        ("densenet121", 58),
        ("cait_xxs24_224", 26),
        ("pvt_v2_b0", 8),
    ],
)
def test_timm_models_have_one_layer_per_block(name, block_count):
    with torch.device("meta"):
        model = timm.create_model(name)
    groups = split_module(model, layer_decay=0.5)
    assert {group.lr_mult for group in groups} == {0.5**depth for depth in range(block_count + 2)}
    assert any(param is model.get_classifier().weight for _, param in groups[0].named_params)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "ResNetForImageClassification"])
def test_peft_preserves_layer_depths(name):
    import peft

    base_depths = measure_depths(build_model(name))
    if name.startswith("Llama"):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    else:
        config = peft.LoraConfig(r=2, target_modules=["convolution"])
    peft_depths = measure_depths(peft.get_peft_model(build_model(name), config))
    assert len(peft_depths) > len(base_depths)
    for full_name, depth in peft_depths.items():
        adapter = r"\.(lora_[AB]\.default|modules_to_save\.default|original_module)"
        assert depth == pytest.approx(base_depths[re.sub(adapter, "", clean_name(full_name))])


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("GPT2LMHeadModel", r".*\.c_\w+\.weight"),
        ("MixtralForCausalLM", r".*layers\.\d+\.(self_attn|mlp|block_sparse_moe)\."),
        ("JambaForCausalLM", r".*layers.*(proj|(proj|router)\.weight)$"),
        ("ResNetForImageClassification", r".*stages.*convolution\.weight"),
    ],
)
def test_hidden_role_matches_name_pattern(name, pattern):
    model = build_model(name)
    hidden = {param for param, role in infer_roles(model).items() if role == "hidden"}
    actual = {name for name, param in model.named_parameters() if param in hidden}
    assert actual
    assert actual == {name for name, _ in model.named_parameters() if re.match(pattern, name)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GPT2LMHeadModel", {"wpe.weight"}),
        ("T5ForConditionalGeneration", {"relative_attention_bias.weight"}),
        ("LlamaForCausalLM", set()),
        ("ConvNextV2ForImageClassification", set()),
        (
            "Dinov2WithRegistersModel",
            {"embeddings.position_embeddings", "embeddings.register_tokens"},
        ),
    ],
)
def test_only_position_embeddings_and_tokens_are_matrices_without_decay(name, expected):
    decay, no_decay = split_module(build_model(name))
    assert all(param.squeeze().ndim >= 2 for _, param in decay.named_params)
    matrices = [name for name, param in no_decay.named_params if param.squeeze().ndim >= 2]
    assert {".".join(name.split(".")[-2:]) for name in matrices} == expected
