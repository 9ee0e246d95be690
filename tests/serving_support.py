"""Small traces of an inference server, and of the captures of its graphs."""

from fixtures.builder import TraceBuilder

BF16 = "c10::BFloat16"
# A layer: its kernels, their microseconds, and the op that launches each. One GEMM runs twice.
LAYER = [
    ("rms_norm_kernel", 10, "_C::rms_norm"),
    ("nvjet_tst_64", 100, "aten::mm"),
    ("paged_decode", 50, "vllm::unified_attention_with_output"),
    ("nvjet_tst_64", 40, "aten::mm"),
]
LAYER_COUNT = 6


def vllm_step(prompt_tokens=0, decodes=0):
    return (
        f"execute_context_{int(prompt_tokens > 0)}({prompt_tokens})_generation_{decodes}({decodes})"
    )


def serve(steps, gap_us=0, **options):
    """Each step is a marker's name and its GEMM's microseconds. A sampler of 20 us follows it."""
    built = TraceBuilder(**options)
    for name, micros in steps:
        with built.span(name):
            if micros:
                built.launch("nvjet_tst_64", micros)
        if micros:
            built.launch("TopKTopPSamplingFromProbKernel", 20)
            built.sync()
        built.host(gap_us)
    return built


def add_request(built, prefill_us, decode_us, decodes, running):
    """SGLang's prefill of 512 tokens, and then decode steps of so many running requests."""
    steps = [("EXTEND bs=1 toks=512", prefill_us), *[(f"DECODE bs={running}", decode_us)] * decodes]
    for name, micros in steps:
        with built.span(f"step[{name}]"):
            built.launch("nvjet_tst", micros)
        built.sync()


def mix_of(prefills, decodes, prefill_us=5000, decode_us=1000):
    """Prefills of 512 tokens, spread among decode steps of 8 requests."""
    steps = [(i / prefills, vllm_step(512), prefill_us) for i in range(prefills)]
    steps += [(i / decodes, vllm_step(decodes=8), decode_us) for i in range(decodes)]
    return serve([step[1:] for step in sorted(steps, key=lambda step: step[0])])


def model_kernels(layer=LAYER):
    layers = [(name, micros) for name, micros, _ in layer] * LAYER_COUNT
    return [("embedding_kernel", 5), *layers, ("lm_head_gemm", 300)]


def replaying(marker, kernels=None, steps=4):
    built = TraceBuilder()
    for _ in range(steps):
        with built.span(marker):
            built.launch_graph(kernels or model_kernels())
        built.sync()
    return built


def shapes(*dims):
    return {"Input Dims": list(dims), "Input type": [BF16] * len(dims)}


def run_model(built, tokens, launch):
    """The ops behind `model_kernels`. `launch` is called with each kernel and its microseconds."""
    with built.op("aten::embedding"):
        launch("embedding_kernel", 5)
    for layer in range(LAYER_COUNT):
        with built.frame(f"nn.Module: Block_{layer}"):
            for place, (kernel, micros, op) in enumerate(LAYER):
                dims = (
                    shapes([tokens, 64], [64, 128 * (place + 1)])
                    if op == "aten::mm"
                    else shapes([tokens, 64])
                )
                with built.frame(f"nn.Module: Part_{4 * layer + place}"), built.op(op, dims):
                    launch(kernel, micros)
    with built.op("aten::mm", shapes([tokens, 64], [64, 1000])):
        launch("lm_head_gemm", 300)


def capture(tokens, named=True):
    """As ROCm records it, or with `named=False` as CUDA does."""
    built = TraceBuilder()

    def launch(kernel, _):
        built.call("cudaLaunchKernel")
        built.events[-1]["args"] |= {"kernel": kernel} if named else {}

    with built.span(f"capture_{tokens}_FULL"):
        built.call("cudaStreamBeginCapture")
        run_model(built, tokens, launch)
        built.call("cudaStreamEndCapture")
    return built
