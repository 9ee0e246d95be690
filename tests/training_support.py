"""A small training loop, with the ops that autograd records."""

from contextlib import nullcontext

from fixtures.builder import TraceBuilder

AUTOGRAD_THREAD, GEMM = 101, "ampere_bf16_s16816gemm"
# 2 x 1000 x 1000 x 1000 FLOPs.
PRODUCT = {"Input Dims": [[1000, 1000], [1000, 1000]], "Input type": ["c10::BFloat16"] * 2}


def product(built, micros, number=None):
    with built.op(
        "aten::mm",
        PRODUCT | ({} if number is None else {"Sequence number": number, "Fwd thread id": 0}),
    ):
        built.launch(GEMM, micros)


def micro_batch(built, recompute=False, layers=3):
    """Forward is 100 us a layer, and backward 200. With `recompute` the last layer runs again."""
    with built.op("aten::embedding", {"Sequence number": 0}):
        built.launch("embedding_kernel", 10)
    for layer in range(layers):
        with built.frame(f"nn.Module: Block_{layer}"):
            product(built, 100, layer + 1)
    with built.thread(AUTOGRAD_THREAD):
        for layer in reversed(range(layers)):
            node = {"Sequence number": layer + 1, "Fwd thread id": 1}
            with built.op("autograd::engine::evaluate_function: MmBackward0", node):
                if recompute and layer == 0:
                    with built.frame(f"nn.Module: Block_{layers - 1}"):
                        product(built, 100, 50)
                product(built, 100)
                product(built, 100)


def update(built, name="AdamW"):
    with built.span(f"Optimizer.step#{name}.step"):
        built.launch("multi_tensor_apply_kernel", 50)


def train(steps=5, marked=True, micro_batches=1, recompute=False, optimizer=update, **options):
    """A step is 960 us of device work and 7 us of idle time, for one micro-batch."""
    built = TraceBuilder(**options)
    for number in range(steps):
        with built.step(number) if marked else nullcontext():
            for _ in range(micro_batches):
                micro_batch(built, recompute)
            if optimizer:
                optimizer(built)
            built.sync()
    return built
