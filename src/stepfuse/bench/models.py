"""The parameter shapes of real models, and of some awkward ones."""

from __future__ import annotations

Shapes = list[tuple[int, ...]]


def resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, kernel: int) -> Shapes:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3) + convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def transformer_matrices(width: int, layers: int) -> Shapes:
    return [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * layers


def gpt2(width: int, layers: int, vocabulary: int = 50257) -> Shapes:
    layer = [each for shape in transformer_matrices(width, 1) for each in (shape, shape[1:])] + [(width,)] * 4
    return [(vocabulary, width), (1024, width), *layer * layers, (width,), (width,)]


MODELS: dict[str, Shapes] = {
    "MLP": [(128, 64), (128,), (10, 128), (10,)],
    "LoRA": [(8, 768)] * 192,
    "ResNet-50": resnet50(),
    "DistilGPT-2": gpt2(768, 6),
    "GPT-2 large": gpt2(1280, 36),
    "768-wide blocks": transformer_matrices(768, 6),
    "256-wide blocks": transformer_matrices(256, 12),
    "one 200M tensor": [(200_000, 1000)],
    "10,000 tiny tensors": [(5 + index % 60,) for index in range(10_000)],
    "512 experts": [(64, 128), (128, 64)] * 256,
    "10 ResNet-50s": resnet50() * 10,
}
