"""The memory of the 4-byte recipe under Trainer and TRL, with FSDP2 and bf16=True."""

import gc
import json
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from schuss.integrations.transformers import optimizer

from support.frameworks import enable_fsdp_on_cpu
from support.shards import gather_weights
from support.world import run_on_ranks

RECIPE = dict(state_dtype="int4", grad_dtype="int8")
TOKENS = torch.randint(128, (16, 4), generator=torch.Generator().manual_seed(0)).tolist()
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
ARGUMENTS = dict(
    use_cpu=True,
    bf16=True,
    fsdp=True,
    learning_rate=0.01,
    max_steps=2,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    save_strategy="no",
    disable_tqdm=True,
)

pytestmark = pytest.mark.slow


def build_model(dtype=torch.bfloat16):
    # FSDP2's gradients are never quantized, and the ranks turn schuss's warnings into errors.
    warnings.filterwarnings("ignore", "schuss: grad_dtype leaves some gradients unquantized")
    torch.manual_seed(0)
    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2)
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=128, **sizes), dtype=dtype)


def build_trainer(model, output_directory, options=RECIPE, state_dict_type="SHARDED", **arguments):
    fsdp_config = {"version": 2, "state_dict_type": f"{state_dict_type}_STATE_DICT"}
    args = TrainingArguments(output_directory, fsdp_config=fsdp_config, **ARGUMENTS | arguments)
    trainer = Trainer(model, args, train_dataset=DATA, eval_dataset=DATA[:2])
    trainer.optimizer_cls_and_kwargs = optimizer("adamw", **options)
    return trainer


def build_sft_trainer(model, output_directory):
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1}, unk_token="<pad>"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
    )
    arguments = {key: value for key, value in ARGUMENTS.items() if key != "bf16"}  # The default.
    args = trl.SFTConfig(str(output_directory), fsdp_config={"version": 2}, **arguments)
    trainer = trl.SFTTrainer(
        model, args, train_dataset=Dataset.from_list(DATA), processing_class=tokenizer
    )
    trainer.optimizer_cls_and_kwargs = optimizer("adamw", **RECIPE)
    return trainer


def find_storages():
    """Return the storages of all live tensors and their gradients, by their addresses."""
    gc.collect()
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = {}
    for tensor in tensors:
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout is torch.strided:
            storage = local.untyped_storage()
            storages[storage._cdata] = storage
    return storages


def count_new_bytes(old_storages):
    """Return the size of the live storages that are not in `old_storages`, over all ranks."""
    storages = [storage for key, storage in find_storages().items() if key not in old_storages]
    total = torch.tensor(sum(storage.nbytes() for storage in storages))
    dist.all_reduce(total)
    return total.item()


def measure_bytes_per_parameter(build):
    """Train, and return the bytes held after each backward pass of the second step."""
    byte_counts = []

    class MemoryRecorder(TrainerCallback):
        def on_substep_end(self, args, state, *_, **kwargs):
            if state.global_step == 1:
                byte_counts.append(count_new_bytes(old_storages))

        on_pre_optimizer_step = on_substep_end

    with enable_fsdp_on_cpu():
        old_storages = find_storages()
        trainer = build(build_model())
        trainer.add_callback(MemoryRecorder())
        trainer.train()
        assert trainer.accelerator.mixed_precision == "bf16"
    parameter_count = sum(param.numel() for param in trainer.model.parameters())
    return [byte_count / parameter_count for byte_count in byte_counts]


def get_dtypes(trainer):
    return {param.dtype for param in trainer.model.parameters()}


@pytest.mark.parametrize("uses_trl", [False, True], ids=["Trainer", "SFTTrainer"])
@run_on_ranks(2)
def test_recipe_holds_five_bytes_per_parameter_over_all_ranks(uses_trl, tmp_path):
    build = build_sft_trainer if uses_trl else build_trainer
    measured = measure_bytes_per_parameter(lambda model: build(model, tmp_path))
    # 2 bytes for the weight, 2 for the gradient, and 4 bits and a scale for each of two moments.
    assert measured == pytest.approx([2 + 2 + 2 * (0.5 + 4 / 128)] * 2, abs=0.15)


@run_on_ranks(2)
def test_explicit_sync_each_batch_false_keeps_unsharded_gradients(tmp_path):
    config = {"gradient_accumulation_kwargs": {"sync_each_batch": False}}
    during_accumulation, before_step = measure_bytes_per_parameter(
        lambda model: build_trainer(model, tmp_path, accelerator_config=config)
    )
    assert during_accumulation > before_step + 1.9  # Each of two ranks holds all gradients.


@pytest.mark.parametrize("state_dict_type", ["SHARDED", "FULL"])
@run_on_ranks(2)
def test_resumed_recipe_keeps_bfloat16_weights_and_is_exact(state_dict_type, tmp_path):
    weights = []
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        with enable_fsdp_on_cpu():
            trainer = build_trainer(
                build_model(),
                tmp_path,
                RECIPE | dict(ema_decay=0.5),
                state_dict_type,
                save_strategy="steps",
                save_steps=1,
                eval_on_start=checkpoint is None,
            )
            trainer.train(checkpoint)
        assert get_dtypes(trainer) == {torch.bfloat16}
        weights.append(gather_weights(trainer.model))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not torch.equal(weights[0]["lm_head.weight"], build_model().lm_head.weight)


@run_on_ranks(2)
def test_checkpoint_of_an_earlier_release_keeps_its_float32_weights(tmp_path):
    with enable_fsdp_on_cpu():
        original = build_trainer(
            build_model(torch.float32), tmp_path, save_strategy="steps", save_steps=1
        )
        original.train()
    dist.barrier()
    if dist.get_rank() == 0:
        state_file = tmp_path / "checkpoint-1/trainer_state.json"
        state = json.loads(state_file.read_text())
        del state["stateful_callbacks"]["schuss"]  # Earlier releases wrote no metadata.
        state_file.write_text(json.dumps(state))
    dist.barrier()
    with enable_fsdp_on_cpu():
        resumed = build_trainer(build_model(), tmp_path)
        with pytest.warns(UserWarning, match="float32 master weights"):
            resumed.train(str(tmp_path / "checkpoint-1"))
    assert get_dtypes(resumed) == {torch.float32}
    torch.testing.assert_close(
        gather_weights(resumed.model), gather_weights(original.model), rtol=0, atol=0
    )


@run_on_ranks(2)
def test_unquantized_optimizer_keeps_float32_master_weights(tmp_path):
    with enable_fsdp_on_cpu():
        trainer = build_trainer(build_model(), tmp_path, options={}, max_steps=1)
        trainer.train()
    assert get_dtypes(trainer) == {torch.float32}


@run_on_ranks(2)
def test_weights_that_cannot_stay_in_bfloat16_are_rejected(tmp_path):
    with enable_fsdp_on_cpu():
        model = build_model()
        model.model.norm.float()
        with pytest.raises(ValueError, match=r"bfloat16, torch.float32.*to\(torch.bfloat16\)"):
            build_trainer(model, tmp_path).train()
        assert model.lm_head.weight.dtype == torch.bfloat16
    with enable_fsdp_on_cpu():
        trainer = build_trainer(build_model(), tmp_path)
        trainer.evaluate()
        with pytest.raises(ValueError, match="eval_on_start=True"):
            trainer.train()
