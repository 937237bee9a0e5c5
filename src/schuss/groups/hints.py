"""Infer a module's position from its name, where the structure is ambiguous.

The word lists hold common naming conventions. They are not a table of architectures.
"""

from schuss.groups.names import make_word_set, split_words

_INPUT_WORDS = make_word_set(
    "emb embed embeds embedder embedding embeddings stem patch in input token tokens "
    "pos position positions positional pe wte wpe"
)
_OUTPUT_WORDS = make_word_set(
    "head heads classifier out output outputs final last f logit logits pooler neck "
    "projector connector unembed unembedding after"
)
_DEPTH_WORDS = make_word_set(
    "layer layers block blocks resblocks stage stages level levels h down downs mid up ups post"
)
_SUBLAYER_WORDS = make_word_set("attentions attns resnets")
_MIDDLE_WORDS = make_word_set("mid middle")
_UP_PATH_WORDS = make_word_set("up ups")
_PARALLEL_WORDS = make_word_set(
    "expert experts heads branch branches adapter adapters ffn ffns mlps"
)
_RESAMPLING_WORDS = make_word_set(
    "downsample downsamples downsampling downsamplers merge merges transition transitions"
)
_TOWER_WORDS = make_word_set(
    "tower towers text vision visual image audio encoder decoder teacher student"
)
_ROUTER_WORDS = make_word_set("gate gating router")
_RELATIVE_POSITION_WORDS = make_word_set("rel relative relpos")
_ADAPTER_WORDS = make_word_set("adapter adapters lora loras")


def is_input(name: str) -> bool:
    """Match embeddings and stems, but not ``embed_out`` or ``token_classifier``."""
    words = split_words(name)
    return bool(words & _INPUT_WORDS) and not is_output(name) and "blocks" not in words


def is_output(name: str) -> bool:
    """Match heads and final norms, but not a U-Net's ``output_blocks``."""
    words = split_words(name)
    return bool(words & _OUTPUT_WORDS) and "blocks" not in words


def is_depth(name: str) -> bool:
    """Match modules that run sequentially, such as ``layers`` or ``stage2``."""
    return bool(split_words(name) & _DEPTH_WORDS)


def is_sublayer_list(name: str) -> bool:
    """Match lists that hold one type of sublayer for every block, such as ``attentions``."""
    return bool(split_words(name) & _SUBLAYER_WORDS)


def is_self_attention(name: str) -> bool:
    """Match ``self_attn``, which belongs to one block even if it is a list."""
    words = split_words(name)
    return "self" in words and bool(words & {"attn", "attention"})


def is_middle(name: str) -> bool:
    """Match the bottleneck of a U-Net."""
    return bool(split_words(name) & _MIDDLE_WORDS)


def is_up_path(name: str) -> bool:
    """Match the upsampling path of a U-Net."""
    return bool(split_words(name) & _UP_PATH_WORDS)


def is_parallel(name: str) -> bool:
    """Match lists whose members run at the same depth, such as experts."""
    return bool(split_words(name) & _PARALLEL_WORDS)


def is_resampling(name: str) -> bool:
    """Match downsampling and transition modules, which run between two stages."""
    return bool(split_words(name) & _RESAMPLING_WORDS)


def is_tower(name: str) -> bool:
    """Match a subnetwork with a separate input, such as ``text_model`` or ``encoder``."""
    return bool(split_words(name) & _TOWER_WORDS)


def is_router(name: str) -> bool:
    """Match the router of a mixture of experts."""
    return bool(split_words(name) & _ROUTER_WORDS)


def is_relative_position(name: str) -> bool:
    """Match relative position encodings, which feed the attention and not the stem."""
    return bool(split_words(name) & _RELATIVE_POSITION_WORDS)


def is_per_layer(name: str) -> bool:
    """Match modules that compute an input for every block, such as ``per_layer_projection``."""
    return "per" in split_words(name) and is_depth(name) and not is_output(name)


def is_adapter_list(name: str) -> bool:
    """Match lists of adapters, such as ``loras``."""
    return bool(split_words(name) & _ADAPTER_WORDS)
