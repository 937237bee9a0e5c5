"""Runs steps through Triton's compiler, loader and launcher, down to a fake CUDA driver.

The driver records its calls and runs no kernel, and its device memory is host memory. This file
runs itself in a subprocess, in which Triton's interpreter is disabled.
"""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

import schuss
from schuss.backends.triton import codegen

# With a GPU, the real driver is tested instead.
pytestmark = [pytest.mark.needs("the fake CUDA driver"), pytest.mark.slow]

SHAPES = [(3, 2048), (5,)]
TILE_TO_TENSOR = [0, 0, 0, 1]
PARAM_COUNT = 128
STREAMS = (0x7F00_0000_0010, 0x7F00_0000_0020)


def record_steps():
    """Return the driver's calls in each of three steps. The last step uses another stream."""
    import torch._dynamo  # It queries devices, so import it before torch.cuda is patched.

    from schuss.backends.triton.launcher import TritonLauncher

    params = [torch.ones(shape, requires_grad=True) for shape in SHAPES]
    steps, streams, retained = [], [], []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def on_load(name):
        steps[-1].append({"load": name.decode()})

    pointer, count = ctypes.c_void_p, ctypes.c_uint
    tables = ctypes.POINTER(ctypes.POINTER(pointer))

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, count, count, pointer, tables)
    def on_launch(name, blocks, threads, stream, arguments):
        event = {"launch": name.decode(), "blocks": blocks, "threads": threads, "stream": stream}
        if name == codegen.KERNEL_NAME.encode():
            event["tile_to_tensor"] = list((ctypes.c_int32 * blocks).from_address(arguments[0][0]))
            record = (ctypes.c_int64 * 8).from_address(arguments[1][0])
            event["has_addresses"] = {params[0].data_ptr(), params[0].grad.data_ptr()} <= set(
                record
            )
        steps[-1].append(event)

    driver = ctypes.CDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1"))
    for name, callback in (("on_load", on_load), ("on_launch", on_launch)):
        pointer.in_dll(driver, name).value = ctypes.cast(callback, pointer).value
    sys.setdlopenflags(os.RTLD_LAZY)  # the fake lacks the functions that a step does not call
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device: (8, 0)
    torch.cuda.current_stream = torch._C._cuda_getCurrentRawStream = lambda device: streams[-1]
    torch.Tensor.record_stream = lambda tensor, stream: retained.append(stream)
    TritonLauncher.supports_device = classmethod(lambda cls, device: True)

    optimizer = schuss.LARS(params, lr=0.1, backend="triton")
    for stream in (STREAMS[0], *STREAMS):
        steps.append([])
        streams.append(stream)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.param_groups[0]["lr"] /= 2
        optimizer.step()
    return {"steps": steps[:], "retained": retained[:], "costs": count_backward_launches(steps)}


def count_backward_launches(steps):
    """Return the launches, and the uploads of each table, in the fourth backward pass."""
    import torch

    from schuss.backends.triton import uploads

    upload, costs = uploads.upload_to_device, {}

    def record_upload(table, device):
        steps[-1].append({"scalars" if table.dtype.kind == "f" else "records": 1})
        return upload(table, device)

    uploads.upload_to_device = record_upload
    for name in ("grad_dtype", "backward_and_step"):
        params = [torch.ones(32, 128, requires_grad=True) for _ in range(PARAM_COUNT)]
        grads = [torch.ones_like(param) for param in params]  # stable addresses, as on a GPU
        options = {"grad_dtype": "int8"} if name == "grad_dtype" else {}
        optimizer = schuss.SGD(params, backend="triton", **options)
        for _ in range(4):
            steps.append([])
            optimizer.param_groups[0]["lr"] /= 2
            if options:
                torch.autograd.backward(params, grads)
            else:
                loss = sum((p * g).sum() for p, g in zip(params, grads, strict=True))
                schuss.backward_and_step(optimizer, loss)
            kinds = ("launch", "scalars", "records")
            counts = [sum(kind in event for event in steps[-1]) for kind in kinds]
            if options:
                torch.autograd.backward(params, grads)  # a second batch
            optimizer.step()
            optimizer.zero_grad(set_to_none=not options)
        costs[name] = counts
    return costs


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Run `record_steps` with an unwritable HOME: Triton also builds launchers in its cache."""
    directory = tmp_path_factory.mktemp("cuda")
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    source, library = Path(__file__).with_name("fake_cuda.c"), directory / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TRITON_")}
    environment |= {"TRITON_LIBCUDA_PATH": str(directory), "HOME": str(library)}
    environment["TRITON_CACHE_DIR"] = str(directory / "cache")
    process = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def get_launches(step):
    return [event for event in step if "launch" in event]


def test_every_kernel_is_loaded_once_and_before_the_first_launch(recording):
    events = [event for step in recording["steps"] for event in step]
    assert sorted(event["load"] for event in events[:4]) == ["combine", *[codegen.KERNEL_NAME] * 3]
    assert get_launches(events) == events[4:]


def test_launch_has_one_block_per_tile_and_the_current_addresses(recording):
    for step in recording["steps"]:
        first, combine, scalars, second = get_launches(step)
        assert scalars["tile_to_tensor"] == [0, 1]
        assert (combine["launch"], combine["blocks"]) == ("combine", 2 * len(SHAPES))
        for launch in (first, second):
            assert (launch["tile_to_tensor"], launch["threads"], launch["has_addresses"]) == (
                TILE_TO_TENSOR,
                128,
                True,
            )


def test_launches_and_tables_use_the_current_stream(recording):
    used = [{event["stream"] for event in get_launches(step)} for step in recording["steps"]]
    assert used == [{STREAMS[0]}, {STREAMS[0]}, {STREAMS[1]}]
    assert set(recording["retained"]) == {STREAMS[1]}


def test_quantized_gradient_takes_one_launch_and_no_upload(recording):
    assert recording["costs"]["grad_dtype"] == [PARAM_COUNT, 0, 0]


def test_backward_and_step_takes_two_launches_and_an_upload_for_each_of_8_batches(recording):
    launch_count, scalar_upload_count, record_upload_count = recording["costs"]["backward_and_step"]
    assert (launch_count, scalar_upload_count) == (16, 8)
    assert record_upload_count <= 8  # Only for a batch whose gradients have new addresses.


if __name__ == "__main__":
    json.dump(record_steps(), sys.stdout)
