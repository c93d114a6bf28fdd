"""The time and memory that `qcompile.load` takes, on checkpoints with random values.

    python benchmarks/loading.py

On a GPU, a packed Llama-3-8B is timed beside a plain read of its files, both from the page cache. On any machine, a
float Llama-3.2-1B is quantized as it loads, and the device's peak memory is set beside the packed size.
"""

import json
import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from shapes import DEVICE, MODELS

import qcompile
from qcompile.bench.measuring import seconds
from qcompile.plan.report import held_bytes

GROUP = 128


def _write(directory: Path, name: str, tensors_of: Callable[[str, torch.Size], dict], **settings: object) -> None:
    config = transformers.AutoConfig.for_model(**MODELS[name], bos_token_id=None, eos_token_id=None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.device(DEVICE):
        made = (tensors_of(key, weight.shape) for key, weight in model.named_parameters())
        save_file(
            {key: each.cpu() for tensors in made for key, each in tensors.items()}, directory / "model.safetensors"
        )
    (directory / "config.json").write_text(
        json.dumps(config.to_dict() | {"architectures": [type(model).__name__]} | settings)
    )


def write_gptq(directory: Path, name: str, act_order: bool) -> None:
    """Linears that read one input get one order, as they do from GPTQ."""
    orders: dict[int, torch.Tensor] = {}

    def tensors_of(key: str, shape: torch.Size) -> dict:
        if "_proj." not in key:
            return {key: torch.randn(shape, dtype=torch.half) * 0.02 + (len(shape) == 1)}
        (N, K), prefix = shape, key.removesuffix("weight")
        order = orders.setdefault(K, torch.randperm(K) if act_order else torch.arange(K))
        return {
            f"{prefix}qweight": torch.randint(-(2**31), 2**31, (K // 8, N), dtype=torch.int32),
            f"{prefix}qzeros": torch.full((K // GROUP, N // 8), 0x77777777, dtype=torch.int32),
            f"{prefix}scales": torch.full((K // GROUP, N), 0.0005, dtype=torch.half),
            f"{prefix}g_idx": (order // GROUP).int(),
        }

    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": act_order}
    _write(directory, name, tensors_of, dtype="float16", quantization_config=settings)


def _read(directory: Path) -> None:
    buffer = bytearray(2**26)
    for path in directory.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def time_packed(directory: Path) -> None:
    write_gptq(directory, "Llama-3-8B", False)
    models = []

    def time_loading(label: str, place: Path) -> None:
        reading = seconds(lambda: _read(place))
        loading = seconds(lambda: models.append(qcompile.load(place, device="cuda")))
        print(f"Llama-3-8B in {label}: read in {reading:.1f} s, loaded in {loading:.1f} s", flush=True)

    time_loading("GPTQ", directory)
    print(f"saved in {seconds(lambda: qcompile.save(models[0], directory / 'saved')):.1f} s", flush=True)
    time_loading("qcompile's format", directory / "saved")


def _peak() -> int:
    return (
        torch.cuda.max_memory_allocated()
        if DEVICE == "cuda"
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )


def _measure_floats(directory: Path) -> None:
    _, before = transformers.LlamaForCausalLM, _peak()  # with the libraries loaded
    weights = list(qcompile.load(directory, device=DEVICE).parameters())
    sizes = _peak() - before, sum(map(held_bytes, weights)), max(each.numel() * each.itemsize for each in weights)
    print(
        "Llama-3.2-1B from floats: {:.2f} GB at the peak, {:.2f} packed; the largest tensor is {:.2f}".format(
            *(size / 1e9 for size in sizes)
        )
    )


def _write_floats(directory: Path) -> None:
    _write(
        directory, "Llama-3.2-1B", lambda key, shape: {key: torch.randn(shape, dtype=torch.bfloat16)}, dtype="bfloat16"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for step in (_write_floats, _measure_floats, *[time_packed] * (DEVICE == "cuda")):
            worker = multiprocessing.get_context("spawn").Process(target=step, args=(Path(temporary),))
            worker.start()  # A process of its own has a peak of its own.
            worker.join()
