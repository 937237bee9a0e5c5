"""Roles determine optimizer state, so they must not change. `make layers` checks more models."""

import pytest
import torch
from torch import nn

from benchmarks.layers import (
    DIFFUSERS,
    HELD_OUT,
    TRANSFORMERS,
    build_case,
    compute_roles_fingerprint,
    load_recorded_roles,
)
from schuss.groups.roles import infer_roles

EXPECTED = {
    "BertForMaskedLM": {
        "bert.embeddings.position_embeddings.weight": "embedding",
        "bert.encoder.layer.0.attention.self.query.weight": "hidden",
        "cls.predictions.transform.dense.weight": "head",
        "cls.predictions.decoder.weight": "embedding",  # tied
    },
    "GptOssForCausalLM": {
        "model.embed_tokens.weight": "embedding",
        "model.layers.0.mlp.experts.down_proj": "hidden",
        "model.layers.0.mlp.experts.down_proj_bias": "vector",
        "lm_head.weight": "head",
    },
    "MambaForCausalLM": {"backbone.layers.1.mixer.A_log": "vector"},
    "XLNetLMHeadModel": {"transformer.layer.1.rel_attn.seg_embed": "embedding"},
    "ViTForImageClassification": {
        "vit.embeddings.patch_embeddings.projection.weight": "embedding",
        "vit.embeddings.position_embeddings": "embedding",
        "vit.embeddings.cls_token": "vector",
        "classifier.weight": "head",
    },
    "efficientvim_m1": {"stages.1.blocks.0.alpha": "vector"},
    "mvitv2_tiny": {"stages.1.blocks.0.attn.rel_pos_h": "embedding", "head.fc.weight": "head"},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_roles_match_recorded_fingerprint(name):
    model = build_case(name).model
    roles = infer_roles(model)
    assert {key: roles[model.get_parameter(key)] for key in EXPECTED[name]} == EXPECTED[name]
    assert compute_roles_fingerprint(model) == load_recorded_roles()[name]


def test_every_listed_model_has_fingerprint():
    assert {*TRANSFORMERS, *DIFFUSERS, *HELD_OUT} <= load_recorded_roles().keys()


def test_bare_matrices_without_blocks_are_embeddings():
    model = nn.ParameterDict({name: torch.ones(9, 4) for name in ("users", "films")})
    assert set(infer_roles(model).values()) == {"embedding"}
