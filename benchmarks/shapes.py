"""The parameter shapes that the benchmarks use."""

import random

Shapes = list[tuple[int, ...]]


def get_resnet50_shapes() -> Shapes:
    """Return ResNet-50's shapes: 161 tensors with 25.6 million elements."""

    def get_conv_shapes(outputs: int, inputs: int, kernel_size: int) -> Shapes:
        return [
            (outputs, inputs, kernel_size, kernel_size),
            (outputs,),
            (outputs,),
        ]  # with its batch norm

    shapes = get_conv_shapes(64, 3, 7)
    channels = 64
    for width, block_count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block_index in range(block_count):
            shapes += (
                get_conv_shapes(width, channels, 1)
                + get_conv_shapes(width, width, 3)
                + get_conv_shapes(4 * width, width, 1)
            )
            shapes += get_conv_shapes(4 * width, channels, 1) if block_index == 0 else []
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def get_gpt2_shapes() -> Shapes:
    """Return GPT-2's shapes: 148 tensors with 124.4 million elements."""
    width = 768
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + mlp) * 12, *norm]


def get_llama_1b_shapes() -> Shapes:
    """Return the shapes of Llama 3.2 1B, with a tied head: 146 tensors, 1.24 billion elements."""
    width = 2048
    attention = [(width, width), (512, width), (512, width), (width, width)]
    mlp = [(8192, width), (8192, width), (width, 8192)]
    return [(128256, width), *[*attention, *mlp, (width,), (width,)] * 16, (width,)]


def get_llama_8b_shapes() -> Shapes:
    """Return the shapes of Llama 3 8B, with an untied head: 291 tensors, 8.03 billion elements."""
    width = 4096
    attention = [(width, width), (1024, width), (1024, width), (width, width)]
    mlp = [(14336, width), (14336, width), (width, 14336)]
    embedding = (128256, width)
    return [embedding, *[*attention, *mlp, (width,), (width,)] * 32, (width,), embedding]


def select_hidden_matrices(shapes: Shapes) -> Shapes:
    """Return a language model's matrices, without the embedding and a head of the same shape."""
    return [shape for shape in shapes if len(shape) == 2 and shape != shapes[0]]


def get_qwen3_expert_shapes(layer_count: int = 48) -> Shapes:
    """Return the two stacks of 128 experts in each of `layer_count` layers of Qwen3 30B."""
    return [(128, 1536, 2048), (128, 2048, 768)] * layer_count


def get_small_shapes() -> Shapes:
    """Return 500 vector shapes of 1 to 1,024 elements."""
    generator = random.Random(0)
    return [(generator.randint(1, 1024),) for _ in range(500)]


def get_lora_shapes() -> Shapes:
    """Return rank-8 adapter shapes for 32 Llama blocks: 448 matrices, 9.2 million elements."""
    width = 2048
    mlp_width = 5632
    linears = [
        (width, width),
        (256, width),
        (256, width),
        (width, width),
        (mlp_width, width),
        (mlp_width, width),
        (width, mlp_width),
    ] * 32
    return [shape for outputs, inputs in linears for shape in ((8, inputs), (outputs, 8))]


SHAPE_LISTS = {
    "resnet50": get_resnet50_shapes,
    "gpt2": get_gpt2_shapes,
    "small": get_small_shapes,
    "lora": get_lora_shapes,
}
