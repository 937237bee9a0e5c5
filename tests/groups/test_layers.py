"""`layers="auto"` on synthetic models, verified by the size of each parameter's update."""

import copy
import math
import sys
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import schuss
from schuss.groups import infer_roles, split_module


def measure_depths(model, **options):
    """Return each parameter's distance from the top layer, measured from one SGD step."""
    optimizer = schuss.SGD(model, lr=1.0, layer_decay=0.5, **options)
    for param in model.parameters():
        param.detach().zero_()
        param.grad = torch.ones_like(param)
    optimizer.step()
    return {name: -math.log2(-p.detach().mean()) for name, p in model.named_parameters()}


def assert_depths(model, expected, **options):
    """Compare each parameter's depth with that of its longest matching prefix in `expected`."""
    actual = measure_depths(model, **options)
    expected_by_name = {
        name: expected[max(filter(name.startswith, expected), key=len)] for name in actual
    }
    assert actual == pytest.approx(expected_by_name)


class Net(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)


class Block(nn.Module):
    def __init__(self, **extra):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.up = nn.Linear(4, 8)
        self.down = nn.Linear(8, 4)
        for name, child in extra.items():
            setattr(self, name, child)


class OtherBlock(Block):
    pass


def build_blocks(count):
    return nn.ModuleList(Block() for _ in range(count))


def build_linear():
    return nn.Linear(4, 4)


def build_transformer(count=2):
    return Net(
        embed=nn.Embedding(9, 4),
        blocks=build_blocks(count),
        norm=nn.LayerNorm(4),
        head=build_linear(),
    )


def build_mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), build_linear(), nn.ReLU(), nn.Linear(4, 1))


def build_convnext():
    stem = nn.Sequential(nn.Conv2d(3, 4, 2), nn.LayerNorm(4))
    downsample = [nn.Sequential(nn.LayerNorm(4), nn.Conv2d(4, 4, 2)) for _ in range(2)]
    return Net(
        downsample_layers=nn.ModuleList([stem, *downsample]),
        stages=nn.ModuleList(nn.Sequential(*build_blocks(count)) for count in (1, 2, 1)),
        norm=nn.LayerNorm(4),
        head=build_linear(),
    )


def build_encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 3, norm=nn.LayerNorm(4))


def build_with_parallel_list(name, **extra):
    members = (Block(**{name: build_blocks(3)}, **copy.deepcopy(extra)) for _ in range(2))
    return Net(embed=nn.Embedding(9, 4), blocks=nn.ModuleList(members), head=build_linear())


def build_with_shared_block(name, members):
    shared = Block(**{name: nn.ModuleList(members)})
    layers = nn.ModuleList([Net(shared=shared), Block(), Net(shared=shared)])
    return Net(embed=build_linear(), blocks=layers)


TWO_BLOCKS = {"embed": 3, "blocks.0": 2, "blocks.1": 1, "norm": 0, "head": 0}
CASES = {
    "transformer": (build_transformer, TWO_BLOCKS),
    "one block": (lambda: build_transformer(1), {"embed": 2, "blocks.0": 1, "norm": 0, "head": 0}),
    "MLP": (build_mlp, {"0": 2, "2": 1, "4": 0}),
    "MLP in a shell": (lambda: Net(net=build_mlp()), {"net.0": 2, "net.2": 1, "net.4": 0}),
    "nn.TransformerEncoder": (
        build_encoder,
        {"layers.0": 3, "layers.1": 2, "layers.2": 1, "norm": 0},
    ),
    "original ConvNeXt": (
        build_convnext,
        {
            "downsample_layers.0": 5,
            "stages.0.0": 4,
            "downsample_layers.1": 3,
            "stages.1.0": 3,
            "stages.1.1": 2,
            "downsample_layers.2": 1,
            "stages.2.0": 1,
            "norm": 0,
            "head": 0,
        },
    ),
    "VGG": (
        lambda: nn.Sequential(
            nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)),
            nn.Sequential(build_linear(), nn.ReLU(), nn.LayerNorm(4), build_linear()),
        ),
        {"0.0": 3, "0.1": 3, "0.3": 2, "1.0": 1, "1.2": 0, "1.3": 0},
    ),
    "flat Sequential": (
        lambda: nn.Sequential(nn.Embedding(9, 4), Block(), Block(), nn.LayerNorm(4), build_mlp()),
        {"0": 3, "1": 2, "2": 1, "3": 0, "4": 0},
    ),
    "backbone and head": (
        lambda: nn.Sequential(
            OrderedDict(body=Net(embed=build_linear(), blocks=build_blocks(2)), top=build_mlp())
        ),
        {"body.embed": 3, "body.blocks.0": 2, "body.blocks.1": 1, "top": 0},
    ),
    "numbered stages": (
        lambda: Net(
            conv1=build_linear(),
            layer1=nn.Sequential(*build_blocks(2)),
            layer2=nn.Sequential(*build_blocks(2)),
            fc=build_linear(),
        ),
        {"conv1": 5, "layer1.0": 4, "layer1.1": 3, "layer2.0": 2, "layer2.1": 1, "fc": 0},
    ),
    "numbered blocks": (
        lambda: Net(conv=build_linear(), block1=Block(), block2=Block(), fc=build_linear()),
        {"conv": 3, "block1": 2, "block2": 1, "fc": 0},
    ),
    "registered backwards": (
        lambda: Net(
            head=build_linear(), norm=nn.LayerNorm(4), blocks=build_blocks(2), embed=build_linear()
        ),
        TWO_BLOCKS,
    ),
    "two kinds of block": (
        lambda: Net(
            embed=build_linear(), blocks=nn.ModuleList([Block(), OtherBlock()]), head=build_linear()
        ),
        TWO_BLOCKS,
    ),
    "blocks in a dict": (
        lambda: Net(embed=build_linear(), blocks=nn.ModuleDict({"0": Block(), "1": Block()})),
        TWO_BLOCKS,
    ),
    "blocks that are lists": (
        lambda: Net(
            embed=build_linear(),
            blocks=nn.ModuleList(nn.ModuleList([Block(), OtherBlock()]) for _ in range(2)),
        ),
        TWO_BLOCKS,
    ),
    "experts": (lambda: build_with_parallel_list("experts"), TWO_BLOCKS),
    "experts under another name": (
        lambda: build_with_parallel_list("pool", router=build_linear()),
        TWO_BLOCKS,
    ),
    "attention heads": (lambda: build_with_parallel_list("heads"), TWO_BLOCKS),
    "parallel lists": (
        lambda: Net(
            embed=build_linear(),
            blocks=build_blocks(2),
            norms=nn.ModuleList(nn.LayerNorm(4) for _ in range(2)),
            heads=nn.ModuleList(build_linear() for _ in range(2)),
        ),
        {"embed": 3, "blocks.0": 2, "norms.0": 2, "blocks.1": 1, "norms.1": 1, "heads": 0},
    ),
    "bare parameters": (
        lambda: Net(
            blocks=build_blocks(2),
            cls_token=nn.Parameter(torch.zeros(1, 1, 4)),
            logit_scale=nn.Parameter(torch.tensor(1.0)),
        ),
        {"cls_token": 3, "blocks.0": 2, "blocks.1": 1, "logit_scale": 0},
    ),
    "towers of unequal depth": (
        lambda: Net(left=build_transformer(1), right=build_transformer(3)),
        {
            **{"left.embed": 4, "left.blocks.0": 1, "left": 0},
            **{"right.embed": 4, "right.blocks.0": 3, "right.blocks.1": 2, "right.blocks.2": 1},
            "right": 0,
        },
    ),
    "U-Net whose middle is registered last": (
        lambda: Net(
            conv=build_linear(),
            down=build_blocks(1),
            up=build_blocks(1),
            mid=build_blocks(1),
            out=build_linear(),
        ),
        {"conv": 4, "down": 3, "mid": 2, "up": 1, "out": 0},
    ),
    "one list for each kind of sublayer": (
        lambda: Net(
            embed=build_linear(), mid=Net(attentions=build_blocks(1), resnets=build_blocks(2))
        ),
        {"embed": 3, "mid.attentions.0": 2, "mid.resnets.0": 2, "mid.resnets.1": 1},
    ),
    "embeddings of numbered stages": (
        lambda: Net(
            embed1=build_linear(),
            embed2=build_linear(),
            blocks1=build_blocks(1),
            blocks2=build_blocks(1),
        ),
        {"embed1": 3, "blocks1": 2, "embed2": 1, "blocks2": 1},
    ),
    "downsampling that leads into its stage": (
        lambda: Net(
            embed=build_linear(),
            stages=nn.Sequential(
                Net(blocks=build_blocks(2)), Net(blocks=build_blocks(2), merge=build_linear())
            ),
        ),
        {
            **{"embed": 5, "stages.0.blocks.0": 4, "stages.0.blocks.1": 3},
            **{"stages.1.merge": 2, "stages.1.blocks.0": 2, "stages.1.blocks.1": 1},
        },
    ),
    "a plain list after the trunk": (
        lambda: Net(embed=build_linear(), blocks=build_blocks(2), extra=build_blocks(1)),
        {"embed": 4, "blocks.0": 3, "blocks.1": 2, "extra": 1},
    ),
    "relative positions from a network that all blocks share": (
        lambda: Net(embed=build_linear(), rel_pos=Block(), blocks=build_blocks(2)),
        {**TWO_BLOCKS, "rel_pos": 2},
    ),
    "inputs for each layer": (
        lambda: Net(
            embed=build_linear(),
            blocks=build_blocks(2),
            embed_per_layer=nn.Embedding(9, 4),
            per_layer_projection=build_linear(),
            per_layer_norm=nn.RMSNorm(4),
            per_layer_heads=build_linear(),
        ),
        {**TWO_BLOCKS, "per_layer": 2, "per_layer_heads": 0},
    ),
    "a shared block with an adapter for each use": (
        lambda: build_with_shared_block(
            "adapters", [build_linear(), nn.Identity(), build_linear()]
        ),
        {"embed": 4, "blocks.0": 3, "blocks.1": 2, "blocks.0.shared.adapters.2": 1},
    ),
    "a shared block with more adapters than uses": (
        lambda: build_with_shared_block(
            "adapters", [build_linear(), build_linear(), build_linear()]
        ),
        {"embed": 4, "blocks.0": 3, "blocks.1": 2},
    ),
    "a shared block with as many experts as uses": (
        lambda: build_with_shared_block("experts", [build_linear(), build_linear()]),
        {"embed": 4, "blocks.0": 3, "blocks.1": 2},
    ),
    "two models in a list": (
        lambda: nn.ModuleList([build_transformer(), build_transformer()]),
        {f"{index}.{name}": depth for index in (0, 1) for name, depth in TWO_BLOCKS.items()},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_layer_depths_match_expected(case):
    build_model, expected = CASES[case]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "layer_decay is unsure")
        assert_depths(build_model(), expected)


def build_linears(count):
    return nn.ModuleList(build_linear() for _ in range(count))


AMBIGUOUS_MODELS = {
    "'left' may run in parallel": lambda: Net(
        embed=build_linear(), left=build_blocks(2), right=build_blocks(2)
    ),
    "'pos_conv' is in layer 0 but": lambda: Net(
        embed=build_linear(), blocks=build_blocks(2), pos_conv=nn.Conv1d(4, 4, 3)
    ),
    "all of 'merges' is in layer 0": lambda: Net(merges=build_linears(2), blocks=build_blocks(5)),
    "9 of its 13 matrices share layer 3, as in 'neck'": lambda: Net(
        blocks=build_blocks(2), neck=build_linears(9)
    ),
}


@pytest.mark.parametrize("reason", AMBIGUOUS_MODELS)
def test_ambiguous_order_raises_or_warns_with_auto(reason):
    with pytest.raises(ValueError, match=f"unsure of the layers of Net: {reason}.*layers='auto'"):
        schuss.AdamW(AMBIGUOUS_MODELS[reason](), layer_decay=0.9)
    with pytest.warns(
        UserWarning, match=f"unsure of the layers of Net: {reason}.*layers="
    ) as caught:
        split_module(AMBIGUOUS_MODELS[reason](), layer_decay=0.9, layers="auto")
    assert len(caught) == 1


class NormFirst(Net):
    def forward(self, x):
        return self.blocks(self.late_norm(self.embed_norm(self.embed(x))))


class NormLast(Net):
    def extract_features(self, x):
        return self.embed_norm(self.blocks(self.embed(x)))

    @torch.no_grad()
    def forward(self, x):
        return self.late_norm(self.extract_features(x))


def build_with_late_norm(cls, name):
    return cls(
        embed=build_linear(), blocks=nn.Sequential(*build_blocks(2)), **{name: nn.LayerNorm(4)}
    )


@pytest.mark.parametrize(
    ("cls", "name", "reason"),
    [
        (NormLast, "embed_norm", "is in layer 0 but forward uses it after the blocks"),
        (NormFirst, "late_norm", "is in layer 3 but forward uses it before the blocks"),
    ],
)
def test_forward_order_contradicting_structure_warns(cls, name, reason):
    with pytest.warns(UserWarning, match=f"{cls.__name__}: '{name}' {reason}. Check"):
        split_module(build_with_late_norm(cls, name), layer_decay=0.9, layers="auto")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("cls", "name", "depth"), [(NormFirst, "embed_norm", 3), (NormLast, "late_norm", 0)]
)
def test_forward_order_matching_structure_does_not_warn(cls, name, depth):
    assert_depths(build_with_late_norm(cls, name), {**TWO_BLOCKS, name: depth})


@pytest.mark.filterwarnings("error")
def test_forward_without_source_uses_structure():
    cls = type(
        "Typed", (Net,), {"forward": eval("lambda self, x: self.embed_norm(self.blocks(x))")}
    )
    assert_depths(build_with_late_norm(cls, "embed_norm"), TWO_BLOCKS)


@pytest.mark.filterwarnings("error")
def test_unused_inferred_layers_do_not_warn():
    model = AMBIGUOUS_MODELS["'left' may run in parallel"]()
    split_module(model)
    split_module(model, layer_decay=0.9, layers=lambda name: int("embed" not in name))
    infer_roles(model)


def get_names_by_group(model):
    groups = split_module(model, layer_decay=0.5)
    return {group.name: [name for name, _ in group.named_params] for group in groups}


@pytest.fixture(scope="module")
def process_group(tmp_path_factory):
    store = torch.distributed.FileStore(str(tmp_path_factory.mktemp("gloo") / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def checkpoint_first_block(model):
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    return model


def compile_blocks(model):
    model.blocks = nn.ModuleList(torch.compile(block) for block in model.blocks)
    return model


def shard_model(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (1,))
    fully_shard(model.blocks[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.parallel.DistributedDataParallel,
        torch.compile,
        lambda model: torch.compile(nn.parallel.DistributedDataParallel(model)),
        checkpoint_first_block,
        compile_blocks,
        shard_model,
    ],
)
def test_wrappers_change_neither_names_nor_layers(wrap):
    assert get_names_by_group(wrap(build_transformer(3))) == get_names_by_group(
        build_transformer(3)
    )


def test_parametrization_adds_no_layers():
    model = build_mlp()
    nn.utils.parametrizations.weight_norm(model[2])
    assert_depths(model, {"0": 2, "2": 1, "4": 0})


def test_frozen_blocks_count_as_depth():
    model = build_transformer(3)
    model.blocks[1].requires_grad_(False)
    assert get_names_by_group(model) == get_names_by_group(build_transformer(3))


@pytest.mark.parametrize("copied", ["", "blocks"])
def test_frozen_copy_does_not_change_depths(copied):
    model = build_transformer()
    expected = measure_depths(model)
    model.ema_layers = copy.deepcopy(model.get_submodule(copied)).requires_grad_(False)
    actual = measure_depths(model)
    assert {name: actual[name] for name in expected} == expected


@pytest.mark.parametrize("build_model", [build_transformer, build_mlp, build_convnext])
def test_frozen_teacher_does_not_change_depths(build_model):
    expected = measure_depths(build_model())
    actual = measure_depths(Net(frozen=build_model().requires_grad_(False), live=build_model()))
    assert {name: actual[f"live.{name}"] for name in expected} == expected


@pytest.mark.parametrize("head_first", [False, True])
def test_tied_weights_count_as_embedding(head_first):
    children = {"embed": nn.Embedding(4, 4), "blocks": build_blocks(2), "head": build_linear()}
    children["head"].weight = children["embed"].weight
    model = Net(**dict(reversed(children.items())) if head_first else children)
    assert_depths(model, {**TWO_BLOCKS, "head.weight": 3})


def test_direct_parameter_of_interleaved_list_gets_layer():
    model = build_convnext()
    model.stages.pos_embed = nn.Parameter(torch.zeros(3, 4))
    assert measure_depths(model)["stages.pos_embed"] == 5


@pytest.mark.parametrize(
    "model",
    [build_linear(), Net(a=build_linear(), b=build_linear()), nn.Sequential(build_linear())],
)
def test_layer_decay_without_layers_raises(model):
    with pytest.raises(ValueError, match=r"found no layers.*layers="):
        split_module(model, layer_decay=0.9)


def test_layers_function_sets_depths():
    def get_layer_id(name):
        return {"a": 0, "b": 3}[name.partition(".")[0]]

    model = torch.compile(Net(a=build_linear(), b=build_linear()))
    assert_depths(model, {"_orig_mod.a": 3, "_orig_mod.b": 0}, layers=get_layer_id)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(None, "returned None"), (-1, "returned -1"), (1.5, "returned 1.5"), (2, "every parameter")],
)
def test_invalid_layers_function_raises(layer, message):
    with pytest.raises(ValueError, match=message):
        split_module(build_mlp(), layer_decay=0.9, layers=lambda name: layer)


@pytest.mark.parametrize(
    ("build_model", "expected"),
    [
        (build_mlp, {"2.weight"}),
        (lambda: build_transformer(1), {"blocks.0.up.weight", "blocks.0.down.weight"}),
        (lambda: Net(fc1=build_linear(), fc2=build_linear(), fc3=build_linear()), {"fc2.weight"}),
        (
            lambda: Net(table=nn.Embedding(9, 4), rnn=nn.GRU(4, 4), fc=build_linear()),
            {"rnn.weight_ih_l0", "rnn.weight_hh_l0"},
        ),
        (
            lambda: Net(
                rel_pos=Block(), blocks=build_blocks(1), per_layer_projection=build_linear()
            ),
            {"blocks.0.up.weight", "blocks.0.down.weight"},
        ),
        (build_linear, set()),
    ],
)
def test_hidden_role_excludes_stem_and_head(build_model, expected):
    model = build_model()
    hidden = {param for param, role in infer_roles(model).items() if role == "hidden"}
    assert {name for name, param in model.named_parameters() if param in hidden} == expected


def count_calls(function):
    call_count = 0

    def record_call(*_):
        nonlocal call_count
        call_count += 1

    previous = sys.getprofile()
    sys.setprofile(record_call)
    try:
        function()
    finally:
        sys.setprofile(previous)
    return call_count


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_model",
    [
        lambda size: build_transformer(size // 6),
        lambda size: nn.Sequential(*(build_linear() for _ in range(size // 2))),
    ],
    ids=["blocks", "chain"],
)
def test_grouping_call_count_is_linear_in_parameters(build_model):
    def count_grouping_calls(size):
        model = build_model(size)
        return count_calls(lambda: split_module(model, layer_decay=0.999, no_decay="*.weight"))

    assert count_grouping_calls(10_000) < 11 * count_grouping_calls(1_000)
