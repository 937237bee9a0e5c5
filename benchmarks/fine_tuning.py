"""Fine-tunes all weights of a pretrained model under Trainer, with accumulation and clipping.

    apt install dict-gcide
    python -m benchmarks.fine_tuning --memory --steps 2    # on GPT-2
    python -m benchmarks.fine_tuning --seeds 2             # time
    python -m benchmarks.fine_tuning --model distilbert/distilgpt2 --steps 30 --seeds 2  # loss
    python -m benchmarks.fine_tuning --overhead            # the time that grad_dtype costs

Each run has its own process. Peak memory is resident memory, above that before the model is loaded.
"""

import argparse
import contextlib
import ctypes
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import schuss
from benchmarks.measure import TimedStep, measure_interleaved, measure_peak_extra_bytes
from benchmarks.tables import describe_machine, print_table
from benchmarks.text import CONTEXT_LENGTH, GCIDE, SAMPLE_BYTES, Corpus, sample_paragraphs
from schuss.runtime.gradients.quantized_gradient import get_quantized_values

CPU = torch.device("cpu")
ACCUMULATION_STEPS = 4
LEARNING_RATE = 1e-4
IN_BACKWARD = "Adafactor in backward"
SETTINGS: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "torch AdamW": ("torch.optim.AdamW", torch.float32, dict(fused=True)),
    "bitsandbytes, 8 bits": ("bitsandbytes.optim.AdamW8bit", torch.bfloat16, {}),
    "torchao, 4 bits": ("torchao.optim.AdamW4bit", torch.bfloat16, {"bf16_stochastic_round": True}),
    "bfloat16": ("schuss.AdamW", torch.bfloat16, {}),
    "int8": ("schuss.AdamW", torch.bfloat16, dict(state_dtype="int8", grad_dtype="int8")),
    "int4": ("schuss.AdamW", torch.bfloat16, dict(state_dtype="int4", grad_dtype="int8")),
    IN_BACKWARD: ("schuss.Adafactor", torch.bfloat16, dict(lr=1e-3)),
}


class Result(NamedTuple):
    """The measurements of one run. Bytes are per parameter."""

    allocated_bytes: float  # Weights, gradients and state, just before a step.
    peak_bytes: float
    iteration_seconds: float
    step_seconds: float
    loss: float


class Float32MatmulMode(TorchDispatchMode):
    """Computes bfloat16 matmuls in float32 and rounds once, as bfloat16 instructions do.

    On a CPU without those instructions, torch's backward is ten times slower and dominates the
    time.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        if is_matmul and args[0].dtype == torch.bfloat16:
            return func(*(operand.float() for operand in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def select_matmul_mode() -> contextlib.AbstractContextManager[Any]:
    """Return a context with `Float32MatmulMode`, unless the CPU supports bfloat16 matmuls."""
    has_instructions = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return contextlib.nullcontext() if has_instructions else Float32MatmulMode()


class TokenizedCorpus(Corpus):
    """The start of a text, tokenized for a model. The first 128 windows are for validation."""

    def __init__(self, path: Path, model_name: str) -> None:
        from transformers import AutoTokenizer

        text = path.read_bytes()[: SAMPLE_BYTES // 10].decode(errors="ignore")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(model_name)(text).input_ids)
        validation_length = 128 * (CONTEXT_LENGTH + 1)
        if len(tokens) < 2 * validation_length:
            raise SystemExit(
                f"{path} has {len(tokens)} tokens; {2 * validation_length} are required"
            )
        self.validation = tokens[:validation_length].view(-1, CONTEXT_LENGTH + 1)
        self.train = tokens[validation_length:].unfold(0, CONTEXT_LENGTH + 1, 1)


def iter_storages(value: object) -> Iterator[torch.UntypedStorage]:
    """Yield the storages of a tensor, or of the inner tensors of a wrapper subclass."""
    if hasattr(value, "__tensor_flatten__"):  # torchao wraps codes and scales in a subclass
        for name in value.__tensor_flatten__()[0]:
            yield from iter_storages(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value.untyped_storage()


def count_allocated_bytes(
    model: nn.Module, optimizer: torch.optim.Optimizer, has_gradients: bool
) -> int:
    """Return the bytes of the weights, the state and, with `has_gradients`, the gradients."""
    tensors: list[object] = [
        value for entry in optimizer.state.values() for value in entry.values()
    ]
    tensors += model.parameters()
    for param in model.parameters() if has_gradients else ():
        codes = get_quantized_values(param.grad)
        tensors += [param.grad] if codes is None else [codes, codes.scales]
    storages = [storage for tensor in tensors for storage in iter_storages(tensor)]
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(bytes_by_address.values())


def fine_tune(
    name: str, model_name: str, text_path: Path, steps: int, seed: int, measures_memory: bool
) -> Result:
    """Fine-tune `model_name` with the setting `name`, and return the measurements."""
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from schuss.integrations.transformers import Callback

    if measures_memory:
        ctypes.CDLL("libc.so.6").mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: unmap freed blocks.
    path, dtype, options = SETTINGS[name]
    module_name, _, class_name = path.rpartition(".")
    optimizer_class = getattr(importlib.import_module(module_name), class_name)
    corpus = TokenizedCorpus(text_path, model_name)
    batches = corpus.iter_batches(seed, 1)
    windows = [next(batches)[0] for _ in range(steps * ACCUMULATION_STEPS)]
    models = []
    allocated_bytes = []
    step_starts = []
    step_ends = []

    def record_step_start(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        allocated_bytes.append(
            count_allocated_bytes(model, optimizer, has_gradients=name != IN_BACKWARD)
        )
        step_starts.append(time.perf_counter())

    class StepStartRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
            record_step_start(model, optimizer)

    class StepEndRecorder(TrainerCallback):
        def on_optimizer_step(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
            if name == IN_BACKWARD:  # backward_and_step rejects on_pre_optimizer_step.
                record_step_start(model, optimizer)
            step_ends.append(time.perf_counter())

    class FastTrainer(Trainer):
        def training_step(self, *args: Any, **kwargs: Any) -> Any:
            with select_matmul_mode():
                return super().training_step(*args, **kwargs)

    def run_training() -> None:
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
        for param in model.parameters():  # Replace the memory-mapped weights.
            param.data = param.data.clone()
        optimizer = optimizer_class(
            model.parameters(), **dict(lr=LEARNING_RATE, weight_decay=0.0) | options
        )
        accumulates = name != IN_BACKWARD  # Accumulation would keep all gradients alive.
        arguments = TrainingArguments(
            str(text_path.parent),
            max_steps=steps,
            per_device_train_batch_size=1 if accumulates else ACCUMULATION_STEPS,
            gradient_accumulation_steps=ACCUMULATION_STEPS if accumulates else 1,
            max_grad_norm=1.0 if accumulates else 0.0,
            warmup_steps=steps // 10,
            seed=seed,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        data = [{"input_ids": window, "labels": window} for window in windows]
        trainer_options = dict(
            train_dataset=data, optimizers=(optimizer, None), callbacks=[StepEndRecorder()]
        )
        trainer_class = Trainer if measures_memory else FastTrainer  # Its copies add memory.
        trainer = trainer_class(model, arguments, **trainer_options)
        if accumulates:
            trainer.add_callback(StepStartRecorder())
        else:
            trainer.add_callback(Callback(trainer, backward_and_step=True))
        trainer.train()
        models.append(model)

    peak_bytes = measure_peak_extra_bytes(TimedStep(run_training), CPU)
    model = models[0].float().eval()
    steady_steps = slice(steps // 2 - 1, None)  # After compilation.
    iteration_seconds = statistics.median(
        end - start for start, end in pairwise(step_ends[steady_steps])
    )
    step_seconds = statistics.median(
        end - start
        for start, end in zip(step_starts[steady_steps], step_ends[steady_steps], strict=True)
    )
    with torch.no_grad():
        losses = [
            model(batch, labels=batch).loss.item() for batch in corpus.validation[:32].split(4)
        ]
    parameter_count = sum(param.numel() for param in model.parameters())
    return Result(
        max(allocated_bytes) / parameter_count,
        peak_bytes / parameter_count,
        iteration_seconds,
        step_seconds,
        statistics.mean(losses),
    )


def compare_settings(
    names: list[str], model: str, text_path: Path, steps: int, seeds: int, measures_memory: bool
) -> None:
    """Run each setting in `names` in its own process for each seed, and print the means."""
    results: dict[str, list[Result]] = {name: [] for name in names}
    for seed, name in product(range(seeds), names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            result = executor.submit(
                fine_tune, name, model, text_path, steps, seed, measures_memory
            ).result()
        results[name].append(result)
        print(name, result, file=sys.stderr)
    rows = []
    for name, runs in results.items():
        allocated_bytes, peak_bytes, iteration, step, loss = map(
            statistics.mean, zip(*runs, strict=True)
        )
        half_range = (max(run.loss for run in runs) - min(run.loss for run in runs)) / 2
        sizes = [f"{allocated_bytes:.2f}", f"{peak_bytes:.2f}"]
        times = [f"{iteration:.2f}", f"{step:.2f}", f"{loss:.4f} ± {half_range:.4f}"]
        rows.append([name, *(sizes if measures_memory else times)])
    columns = (
        ["bytes held", "at the peak"] if measures_memory else ["s an iteration", "its step", "loss"]
    )
    print_table([model, *columns], rows)


def measure_grad_dtype_overhead(rounds: int = 15, token_count: int = 512, width: int = 768) -> None:
    """Print the time that int8 gradients add to two GPT-2 blocks with four micro-batches."""
    batch = torch.randn(token_count // 128, 128, width, dtype=torch.bfloat16)
    timed_steps = {}
    for grad_dtype in (None, "int8"):
        blocks = (
            nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True) for _ in "ab"
        )
        model = nn.Sequential(*blocks).bfloat16()
        optimizer = schuss.AdamW(model, lr=LEARNING_RATE, state_dtype="int4", grad_dtype=grad_dtype)

        def run_iteration(
            model: nn.Module = model, optimizer: schuss.Optimizer = optimizer
        ) -> None:
            for _ in range(ACCUMULATION_STEPS):
                with select_matmul_mode():
                    output: Tensor = model(batch)
                    output.float().square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        timed_steps[str(grad_dtype)] = TimedStep(run_iteration)
    timings = measure_interleaved(timed_steps, CPU, rounds)
    print(
        f"{timings.get_median('None'):.2f} s, "
        f"and {timings.get_ratio('int8', 'None'):.3f} times that in int8"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--overhead", action="store_true")
    args = parser.parse_args()
    print(describe_machine(CPU), end="\n\n")
    if args.overhead:
        measure_grad_dtype_overhead()
        return
    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "text")
        text_path.write_bytes(sample_paragraphs(GCIDE))
        compare_settings(args.only, args.model, text_path, args.steps, args.seeds, args.memory)


if __name__ == "__main__":
    main()
