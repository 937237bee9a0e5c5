"""Check the layer ids that `layer_decay` infers against the data flow of a real forward pass.

    python -m benchmarks.layers                 # The models for which the rules were written.
    python -m benchmarks.layers --held-out      # Models that influenced no rule.
    python -m benchmarks.layers levit_128s ...  # Any models, by name.
    python -m benchmarks.layers --pin           # Rewrite roles.txt.

Roles determine optimizer state, so a model whose roles differ from roles.txt also fails.
Models are built on the meta device, so nothing is downloaded and weights take no memory.
docs/layers.md defines correct ids.
"""

import argparse
import inspect
import warnings
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import timm
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from schuss.groups import split_module
from schuss.groups.roles import ROLES, infer_roles

ROLES_RECORD_PATH = Path(__file__).with_name("roles.txt")

TRANSFORMERS = """
    BertForMaskedLM RobertaForSequenceClassification DistilBertForMaskedLM AlbertForMaskedLM
    ElectraForPreTraining DebertaV2ForSequenceClassification ModernBertForMaskedLM MPNetModel
    MobileBertModel XLNetLMHeadModel EsmForMaskedLM
    GPT2LMHeadModel GPTNeoXForCausalLM GPTJForCausalLM OPTForCausalLM BloomForCausalLM
    FalconForCausalLM LlamaForCausalLM MistralForCausalLM Qwen3ForCausalLM Gemma2ForCausalLM
    Phi3ForCausalLM MambaForCausalLM RwkvForCausalLM
    MixtralForCausalLM Qwen3MoeForCausalLM DeepseekV3ForCausalLM OlmoeForCausalLM GptOssForCausalLM
    T5ForConditionalGeneration BartForConditionalGeneration PegasusForConditionalGeneration
    M2M100ForConditionalGeneration
    ViTForImageClassification DeiTForImageClassification BeitForImageClassification
    Dinov2ForImageClassification SwinForImageClassification Swinv2ForImageClassification
    ConvNextForImageClassification ResNetForImageClassification MobileNetV2ForImageClassification
    MobileViTForImageClassification SegformerForSemanticSegmentation DPTForDepthEstimation
    ViTMAEForPreTraining YolosForObjectDetection
    Wav2Vec2ForCTC HubertForCTC WavLMForCTC WhisperForConditionalGeneration
    ASTForAudioClassification
    CLIPModel SiglipModel BlipForConditionalGeneration LlavaForConditionalGeneration
    PaliGemmaForConditionalGeneration
    AXK2ForCausalLM AriaTextForCausalLM BeamForCausalLM BigBirdPegasusForCausalLM CpmAntForCausalLM
    CwmForCausalLM Data2VecAudioForCTC DebertaV2ForMaskedLM DeepseekV32ForCausalLM
    DiffLlamaForCausalLM DogeForCausalLM EfficientNetForImageClassification ExaoneMoeForCausalLM
    FSMTForConditionalGeneration FalconMambaForCausalLM FocalNetForImageClassification
    GPTNeoForCausalLM GPTNeoXJapaneseForCausalLM Gemma4ForCausalLM GitForCausalLM GlmForCausalLM
    GlmMoeDsaForCausalLM GotOcr2ForConditionalGeneration GraniteForCausalLM GraniteMoeForCausalLM
    GteForMaskedLM IJepaForImageClassification ImageGPTForImageClassification Inkling2ForCausalLM
    Kolibri1_1ForCausalLM LEDForConditionalGeneration MBartForCausalLM
    MetaClip2ForImageClassification NanoChatForCausalLM NystromformerForMaskedLM OlmoForCausalLM
    PersimmonForCausalLM PhimoeForCausalLM Qwen3_5ForCausalLM ReformerForMaskedLM SeedOssForCausalLM
    Starcoder2ForCausalLM Tipsv2DptForSemanticSegmentation UniSpeechSatForCTC
    XLMRobertaXLForCausalLM XLMWithLMHeadModel Zamba2ForCausalLM
""".split()  # noqa: SIM905

# These models influenced no rule, so they measure how well the rules generalize. They were sampled
# from the auto mappings, at most one per source file and none from a file above, excluding those
# that this script cannot run. A model that influences a rule moves to TRANSFORMERS.
HELD_OUT = """
    CvtForImageClassification Data2VecTextForMaskedLM Data2VecVisionForImageClassification
    Ernie4_5ForCausalLM Ernie4_5_MoeForCausalLM FlexOlmoForCausalLM GPTBigCodeForCausalLM
    Glm4ForCausalLM Glm4MoeLiteForCausalLM GraniteMoeSWAForCausalLM HYV3ForCausalLM
    HeliumForCausalLM IBertForMaskedLM Lfm2ForCausalLM LukeForMaskedLM Ministral3ForCausalLM
    ModernBertDecoderForCausalLM MoshiForCausalLM MptForCausalLM MvpForConditionalGeneration
    Olmo2ForCausalLM PLBartForCausalLM RemBertForCausalLM RobertaPreLayerNormForCausalLM SEWDForCTC
    SeamlessM4TForTextToText TextNetForImageClassification TrOCRForCausalLM UltrabertForMaskedLM
    VaultGemmaForCausalLM
""".split()  # noqa: SIM905

# Overrides for default configs that are incomplete, or that differ from the published checkpoints.
CONFIGS = {
    "DebertaV2ForSequenceClassification": {
        "relative_attention": True,
        "norm_rel_ebd": "layer_norm",
        "pos_att_type": ["p2c", "c2p"],
    },
    "EsmForMaskedLM": {"vocab_size": 33, "pad_token_id": 1},
}

# Name prefixes of towers. Like an encoder, a tower has layer ids independent of the decoder's.
IMAGE_TOWERS = ("vision_model.", "model.vision_tower.", "model.multi_modal_projector.")
IMAGE_TOWERS += ("git.image_encoder.", "git.visual_projection.")

LATENTS = {"hidden_states": (1, 4, 32, 32), "timestep": [1]}
# Class name: (config, inputs). An input is a shape as a tuple, or its values as a list.
DIFFUSERS = {
    "UNet2DModel": ({}, {"sample": (1, 3, 32, 32), "timestep": [1]}),
    "UNet2DConditionModel": (
        {},
        {"sample": (1, 4, 32, 32), "timestep": [1], "encoder_hidden_states": (1, 7, 1280)},
    ),
    "DiTTransformer2DModel": ({}, {**LATENTS, "class_labels": [1]}),
    "SD3Transformer2DModel": (
        {"in_channels": 4},
        {**LATENTS, "encoder_hidden_states": (1, 7, 4096), "pooled_projections": (1, 2048)},
    ),
}


@dataclass(frozen=True)
class Case:
    """A model, the keyword arguments of its forward pass, and the name prefixes of its towers."""

    model: nn.Module
    inputs: dict
    towers: tuple[str, ...] = ()


@cache
def list_timm_families():
    """Return the model names of each timm source file: the pretrained ones, if it has any."""
    families = (
        timm.list_models(module=family, pretrained=True) or timm.list_models(module=family)
        for family in timm.list_modules()
    )
    return [[name.partition(".")[0] for name in names] for names in families if names]


def build_case(name):
    """Build the model `name` of diffusers, transformers or timm on the meta device."""
    with torch.device("meta"):
        if name in DIFFUSERS:
            return _build_diffusers_case(name)
        return _build_transformers_case(name) if name[0].isupper() else _build_timm_case(name)


def _build_timm_case(name):
    model = timm.create_model(name)
    input_name = next(iter(inspect.signature(model.forward).parameters))
    # An LSTM takes one slow step for each patch, so it gets a small image.
    is_recurrent = any(isinstance(module, nn.LSTM) for module in model.modules())
    image_shape = (3, 14, 14) if is_recurrent else model.pretrained_cfg["input_size"]
    return Case(model, {input_name: torch.zeros(2, *image_shape)})


def _build_diffusers_case(name):
    import diffusers

    config, inputs = DIFFUSERS[name]
    tensors = {
        key: torch.zeros(spec) if isinstance(spec, tuple) else torch.tensor(spec)
        for key, spec in inputs.items()
    }
    return Case(getattr(diffusers, name)(**config), tensors)


def _build_transformers_case(name):
    import transformers

    cls = getattr(transformers, name)
    config = cls.config_class(**CONFIGS.get(name, {}))
    model = cls(config).to("meta", torch.bfloat16)  # The experts' kernel requires bfloat16.
    image_size = getattr(getattr(config, "vision_config", config), "image_size", 224)
    if isinstance(image_size, int):
        image_size = (image_size, image_size)
    audio_shape = (1, 1024, 128) if name.startswith("AST") else (1, 4000)
    example_inputs = {
        "input_ids": torch.ones(1, 4, dtype=torch.long),
        "decoder_input_ids": torch.ones(1, 4, dtype=torch.long),
        "pixel_values": torch.zeros(1, 3, *image_size, dtype=torch.bfloat16),
        "input_values": torch.zeros(audio_shape, dtype=torch.bfloat16),
        "input_features": torch.zeros(1, 80, 3000, dtype=torch.bfloat16),
    }
    accepted_keys = inspect.signature(model.forward).parameters
    inputs = {key: value for key, value in example_inputs.items() if key in accepted_keys}
    towers = IMAGE_TOWERS
    if config.is_encoder_decoder:
        encoder = model.get_encoder()
        towers = tuple(f"{path}." for path, module in model.named_modules() if module is encoder)
    if name == "ViTMAEForPreTraining":
        towers += ("vit.",)
    return Case(model, inputs, towers)


def _iter_tensors(value):
    """Yield the tensors in nested tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_tensors(item)


class DataFlowRecorder(TorchFunctionMode):
    """Records, at the first use of each parameter, the parameters that its input depends on.

    A set of parameters is a bit mask, with one bit for each parameter in the model's order.

    Attributes:
        upstream_masks: For each used parameter's index, the parameters that precede it.
        activation_masks: For each tensor that depends on the inputs, the parameters it depends on.
        constant_masks: The same for each tensor that depends only on parameters.
    """

    SHAPE_ONLY_FUNCTIONS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
    """These read only the shape or dtype of their second operand."""

    def __init__(self, params, inputs):
        super().__init__()
        self.upstream_masks = {}
        self.activation_masks = dict.fromkeys(inputs, 0)
        self.constant_masks = {param: 1 << index for index, param in enumerate(params)}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        # A meta tensor has no values. These results satisfy the models' input validation.
        if name in ("__bool__", "__contains__", "item") and args[0].is_meta:
            return False
        if name == "_is_all_true":
            return torch.tensor(True, device="cpu")
        result = func(*args, **(kwargs or {}))
        value_arguments = args[:1] if name in self.SHAPE_ONLY_FUNCTIONS else (args, kwargs)
        operands = list(_iter_tensors(value_arguments))
        outputs = list(_iter_tensors(args[0] if name == "__setitem__" else result))
        upstream_mask = 0
        parameter_mask = 0
        for operand in operands:
            upstream_mask |= self.activation_masks.get(operand, 0)
            parameter_mask |= self.constant_masks.get(operand, 0)
        if outputs and any(operand in self.activation_masks for operand in operands):
            for index in _iter_set_bits(parameter_mask):
                self.upstream_masks.setdefault(index, upstream_mask)
            self.activation_masks.update(dict.fromkeys(outputs, upstream_mask | parameter_mask))
        elif parameter_mask:
            self.constant_masks.update(dict.fromkeys(outputs, parameter_mask))
        return result


def _iter_set_bits(mask):
    """Yield the indices of the set bits of `mask`, highest first."""
    while mask:
        index = mask.bit_length() - 1
        yield index
        mask ^= 1 << index


def _make_bit_mask(indices):
    return sum(1 << index for index in indices)


def trace_data_flow(case):
    """Map each used parameter's index to the bit mask of those that feed it, in order of use."""
    recorder = DataFlowRecorder(case.model.parameters(), case.inputs.values())
    with torch.no_grad(), torch.device("meta"), recorder:
        case.model.eval()(**case.inputs)
    names = [name for name, _ in case.model.named_parameters()]
    tower_mask = _make_bit_mask(
        index for index, name in enumerate(names) if name.startswith(case.towers)
    )
    return {
        index: mask if tower_mask >> index & 1 else mask & ~tower_mask
        for index, mask in recorder.upstream_masks.items()
    }


def _measure_longest_path(indices, upstream_masks):
    """Return the length of the longest dependency chain among the parameters at `indices`."""
    masks_by_depth = []
    for index in indices:
        depths = range(len(masks_by_depth), 0, -1)
        depth = next((n for n in depths if masks_by_depth[n - 1] & upstream_masks[index]), 0)
        if depth == len(masks_by_depth):
            masks_by_depth.append(0)
        masks_by_depth[depth] |= 1 << index
    return len(masks_by_depth)


def _is_embedding(model, name):
    """Return whether `name` is an embedding or a token, which is an input at any depth."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_bare_matrix = "weight" not in attribute and getattr(module, attribute).ndim >= 2
    return is_bare_matrix or isinstance(module, nn.Embedding)


def iter_order_violations(model, upstream_masks, layer_by_param):
    """Yield a message for each way in which `layer_by_param` contradicts the forward pass."""
    names, params = zip(*model.named_parameters(), strict=True)
    ids = [layer_by_param[param] for param in params]
    higher_layer_masks = {
        layer: _make_bit_mask(index for index in upstream_masks if ids[index] > layer)
        for layer in set(ids)
    }
    for index, upstream_mask in upstream_masks.items():
        source = next(_iter_set_bits(upstream_mask & higher_layer_masks[ids[index]]), None)
        if source is not None and not (ids[index] == 0 and _is_embedding(model, names[index])):
            yield f"{names[source]} (layer {ids[source]}) feeds {names[index]} (layer {ids[index]})"

    matrix_indices = [
        index
        for index in upstream_masks
        if params[index].ndim >= 2 and not _is_embedding(model, names[index])
    ]
    model_depth = _measure_longest_path(matrix_indices, upstream_masks)
    for layer in sorted(set(ids)):
        layer_indices = [index for index in matrix_indices if ids[index] == layer]
        depth = _measure_longest_path(layer_indices, upstream_masks)
        if depth > max(8, model_depth / 3):
            yield f"layer {layer} holds {depth} of the {model_depth} matrices on the longest path"


def evaluate_layers(model, upstream_masks):
    """Return (verdict, reason). The verdict says if the ids are right, and if schuss warned."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            groups = split_module(model, layer_decay=0.9, layers="auto")
        except ValueError as error:
            return "refused", str(error)
    layer_by_param = {
        param: int(group.name.split("_")[1]) for group in groups for _, param in group.named_params
    }
    violation = next(iter_order_violations(model, upstream_masks, layer_by_param), None)
    if violation:
        return "wrong, warned" if caught else "wrong, silent", violation
    return ("right, warned", str(caught[0].message)) if caught else ("right", "")


def compute_roles_fingerprint(model):
    """Return the number of parameters with each role, and a checksum of all names and roles."""
    roles = infer_roles(model)
    counts = Counter(roles.values())
    listing = " ".join(sorted(f"{name}={roles[param]}" for name, param in model.named_parameters()))
    return " ".join([*(str(counts[role]) for role in ROLES), f"{zlib.crc32(listing.encode()):08x}"])


def load_recorded_roles():
    """Return the fingerprints in roles.txt, by model name."""
    return dict(line.split(" ", 1) for line in ROLES_RECORD_PATH.read_text().splitlines()[1:])


def record_roles(names):
    """Rewrite roles.txt with the fingerprints of the models `names`."""
    lines = [f"{name} {compute_roles_fingerprint(build_case(name).model)}" for name in names]
    ROLES_RECORD_PATH.write_text("\n".join([f"model {' '.join(ROLES)} checksum", *lines, ""]))


def list_development_models():
    """Return the first and last model of each timm family, TRANSFORMERS and DIFFUSERS."""
    timm_names = dict.fromkeys(family[end] for family in list_timm_families() for end in (0, -1))
    return [*timm_names, *TRANSFORMERS, *DIFFUSERS]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", help="names from timm, transformers or diffusers")
    parser.add_argument("--held-out", action="store_true", help="models that influenced no rule")
    parser.add_argument("--pin", action="store_true", help="rewrite roles.txt for all models")
    args = parser.parse_args()
    if args.pin:
        return record_roles([*list_development_models(), *HELD_OUT])
    names = args.models or (HELD_OUT if args.held_out else list_development_models())
    verdict_counts = Counter()
    recorded_roles = load_recorded_roles()
    role_changes = []
    for name in names:
        case = build_case(name)
        expected = recorded_roles.get(name)
        if expected and (actual := compute_roles_fingerprint(case.model)) != expected:
            role_changes.append(f"{name} has the roles {actual}, but roles.txt has {expected}")
        verdict, reason = evaluate_layers(case.model, trace_data_flow(case))
        verdict_counts[verdict] += 1
        print(f"{name:40}{verdict:15}{reason}".rstrip(), flush=True)
    summary = "; ".join(f"{count} {verdict}" for verdict, count in sorted(verdict_counts.items()))
    print(f"\n{len(names)} models: {summary}")
    checked_count = len(recorded_roles.keys() & names)
    print("\n".join(role_changes) or f"Roles are as recorded in {checked_count} models.")
    return bool(role_changes or (verdict_counts["wrong, silent"] and not args.held_out))


if __name__ == "__main__":
    raise SystemExit(main())
