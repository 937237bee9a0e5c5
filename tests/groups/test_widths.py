"""Width inference, and the fan-in and fan-out multipliers of each weight."""

import itertools

import pytest
import timm
import torch
import transformers
from torch import nn

from benchmarks.text import ByteTransformer
from schuss.groups import WidthMultipliers, infer_widths


def build_decoder(model_type, width, **sizes):
    sizes = dict(intermediate_size=3 * width, num_key_value_heads=width // 32) | sizes
    layers = dict(num_hidden_layers=2, num_attention_heads=width // 16, vocab_size=128)
    config = transformers.AutoConfig.for_model(model_type, hidden_size=width, **layers, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def build_mlp(width):
    sizes = [(12, width), (width, width), (width, width), (width, 3)]
    return nn.Sequential(*(nn.Linear(*layer_sizes) for layer_sizes in sizes))


def build_bert(width):
    sizes = dict(hidden_size=width, intermediate_size=4 * width, vocab_size=50)
    return transformers.BertForMaskedLM(
        transformers.BertConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    )


def build_whisper(width):
    sizes = dict(d_model=width, encoder_ffn_dim=2 * width, decoder_ffn_dim=2 * width)
    heads = dict(encoder_attention_heads=2, decoder_attention_heads=2)
    config = transformers.WhisperConfig(**sizes, **heads, encoder_layers=2, decoder_layers=2)
    return transformers.WhisperForConditionalGeneration(config)


def build_gpt2(width):
    config = transformers.GPT2Config(n_embd=width, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def build_timm_model(name, **options):
    return timm.create_model(name, num_classes=10, **options)


MODELS = {
    "byte transformer": ByteTransformer,
    "mlp": build_mlp,
    "llama": lambda width: build_decoder("llama", width),
    "tied llama": lambda width: build_decoder("llama", width, tie_word_embeddings=True),
    "mixtral": lambda width: build_decoder("mixtral", width, num_local_experts=4),
    "gpt2": build_gpt2,
    "bert": build_bert,
    "whisper": build_whisper,
    "vit": lambda width: build_timm_model(
        "vit_tiny_patch16_224", embed_dim=width, depth=2, num_heads=2
    ),
    "convnext": lambda width: build_timm_model(
        "convnext_atto", dims=[width * n for n in (1, 2, 4, 8)]
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("width", [128, 256, 768])  # Equal to a vocabulary or patch size.
def test_inferred_multipliers_match_base_model_comparison(name, width):
    with torch.device("meta"):
        model = MODELS[name](width)
        wide_model = MODELS[name](2 * width)
    inferred = infer_widths(wide_model, width)
    compared = infer_widths(wide_model, model)
    assert inferred.width == 2 * width
    for (key, param), wide_param in zip(
        model.named_parameters(), wide_model.parameters(), strict=True
    ):
        growth = inferred.multipliers[wide_param]
        exact = compared.multipliers[wide_param]
        assert exact.fan_out * exact.fan_in == wide_param.numel() / param.numel(), key
        assert growth == exact or (param.ndim == 1 and param.numel() < width), key
        if exact.fan_out != exact.fan_in and param.ndim == 2:
            is_output = key.endswith(("head.weight", "gate.weight", "fc.weight", "3.weight"))
            assert (exact.fan_in == 2) == is_output, key


def test_base_model_identifies_fixed_dimensions():
    def build_model(width):
        block = nn.TransformerEncoderLayer(width, 2, dim_feedforward=2048)
        return nn.Sequential(nn.Embedding(99, width), block, nn.Linear(width, 99))

    with torch.device("meta"):
        base_model = build_model(64)
        wide_model = build_model(512)
    actual = infer_widths(wide_model, base_model)
    assert (actual.base, actual.width) == (64, 512)
    assert actual.multipliers[wide_model[1].linear1.weight] == WidthMultipliers(fan_out=1, fan_in=8)
    assert actual.multipliers[wide_model[1].linear2.weight] == WidthMultipliers(fan_out=8, fan_in=1)
    with pytest.raises(ValueError, match=r"only in its sizes, but 2\.bias"):
        infer_widths(wide_model, base_model[:2])


def build_chain(*sizes):
    return nn.Sequential(*(nn.Linear(*layer_sizes) for layer_sizes in itertools.pairwise(sizes)))


def test_width_below_the_base_is_reported_as_ambiguous():
    model = build_chain(3, 16, 48, 48, 16, 10)
    assert "16, which is less" in infer_widths(model, 32).ambiguities[0]
    assert not infer_widths(build_mlp(64), 32).ambiguities


@pytest.mark.parametrize("recurrent_class", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("ratio", [1, 2])
def test_width_of_a_recurrent_layer_is_its_hidden_size(recurrent_class, ratio):
    def build_model(width):
        return nn.ModuleDict({"rnn": recurrent_class(10, width, 2), "head": nn.Linear(width, 3)})

    model = build_model(64 * ratio)
    multipliers = infer_widths(model, 64).multipliers
    assert multipliers == infer_widths(model, build_model(64)).multipliers
    assert multipliers[model.rnn.weight_hh_l1] == WidthMultipliers(ratio, ratio)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("base", [16, build_mlp(16)], ids=["width", "model"])
@pytest.mark.parametrize(
    "normalize",
    [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm, nn.utils.spectral_norm],
)
def test_reparametrized_head_raises(normalize, base):
    normalize((model := build_mlp(32))[-1])
    with pytest.raises(ValueError, match=r"the head 3\..* is reparametrized"):
        infer_widths(model, base)


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 8)
        self.head = nn.Linear(8, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens))


class ScaledTiedModel(TiedModel):
    def forward(self, tokens):
        return self.head(self.embed(tokens)) / 2


def test_tied_head_is_reported_only_if_nothing_scales_its_logits():
    model = TiedModel()
    assert infer_widths(model, 4).unscaled_heads == ["head.weight"]
    model.head.register_forward_hook(lambda module, args, logits: logits / 2)
    assert not infer_widths(model, 4).unscaled_heads
    assert not infer_widths(ScaledTiedModel(), 4).unscaled_heads


def build_lora_model():
    import peft

    return peft.get_peft_model(build_mlp(16), peft.LoraConfig(target_modules=["1"]))


def build_two_towers():
    return nn.ModuleDict({"text": ByteTransformer(64), "vision": ByteTransformer(96)})


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (build_lora_model, "adapters"),
        (build_two_towers, "imply width=(64|96), but .* has in_features"),
        (lambda: nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 2)), "lazy"),
        (lambda: nn.LayerNorm(8), "neither an embedding nor a head"),
        (lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.Linear(36, 2)), "4 and 36"),
        (lambda: build_chain(20, 64, 128, 10), "64 and 128"),
        (lambda: build_chain(20, 64, 128, 128, 10), "64 and 128"),
        (lambda: build_chain(20, 128, 64, 10), "64 and 128"),
        (lambda: build_chain(12, 64, 17, 64, 3), "17 inputs of 2"),
    ],
)
def test_model_without_unique_width_raises(build_model, message):
    with pytest.raises(ValueError, match=message):
        infer_widths(build_model(), 4)
