"""One assignment selects schuss in each of TRL's trainers, and their runs resume exactly."""

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import schuss
from schuss.integrations.transformers import Callback, optimizer

VOCABULARY = ["<pad>", "<eos>", *"abcdefgh"]
PROMPTS = [f"{first} {second}" for first in "abcd" for second in "ef"]
COLUMNS = {
    "SFT": dict(prompt=PROMPTS, completion=[" g h"] * 8),
    "DPO": dict(prompt=PROMPTS, chosen=[" g h"] * 8, rejected=[" a"] * 8),
    "KTO": dict(prompt=PROMPTS, completion=[" g h", " a"] * 4, label=[True, False] * 4),
    "GRPO": dict(prompt=PROMPTS),
    "RLOO": dict(prompt=PROMPTS),
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    token_ids = {token: index for index, token in enumerate(VOCABULARY)}
    backend = Tokenizer(models.WordLevel(token_ids, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
    )
    LlamaForCausalLM(config).save_pretrained(directory)
    return str(directory)


def compute_rewards(completion_ids, **_):
    return [float(sum(token_ids)) for token_ids in completion_ids]


def build_trainer(method, model_directory, output_directory, **arguments):
    trainer_arguments = {}
    if method in ("GRPO", "RLOO"):
        arguments |= dict(num_generations=2, max_completion_length=3)
        trainer_arguments["reward_funcs"] = compute_rewards
    config = getattr(trl, f"{method}Config")(
        str(output_directory),
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=4,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        **arguments,
    )
    dataset = Dataset.from_dict(COLUMNS[method])
    trainer_class = getattr(trl, f"{method}Trainer")
    return trainer_class(model_directory, args=config, train_dataset=dataset, **trainer_arguments)


@pytest.mark.parametrize("method", COLUMNS)
def test_resumed_run_equals_uninterrupted_run(method, model_directory, tmp_path):
    models = []
    for checkpoint, step_count in ((None, 4), (str(tmp_path / "checkpoint-2"), 2)):
        trainer = build_trainer(method, model_directory, tmp_path, learning_rate=0.01)
        trainer.optimizer_cls_and_kwargs = optimizer("adamw", ema_decay=0.5, layer_decay=0.5)
        trainer.add_callback(Callback(trainer))
        step_calls = []
        training_step = trainer.training_step
        trainer.training_step = lambda *args, step=training_step, calls=step_calls: (
            calls.append(1) or step(*args)
        )
        trainer.train(checkpoint)
        assert len(step_calls) == step_count
        assert isinstance(trainer.optimizer.optimizer, schuss.AdamW)
        assert any(key.startswith("schuss/lr/") for key in trainer.state.log_history[-2])
        models.append(trainer.model)
    saved = LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    for model in (models[1], saved):
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=0)
    initial = LlamaForCausalLM.from_pretrained(model_directory)
    assert (saved.lm_head.weight - initial.lm_head.weight).abs().max() > 0.005


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_backward_and_step_equals_the_ordinary_run(method, model_directory, tmp_path):
    weights = []
    for backward_and_step in (False, True):
        arguments = dict(learning_rate=0.01, max_grad_norm=0, gradient_accumulation_steps=2)
        trainer = build_trainer(method, model_directory, tmp_path, **arguments)
        trainer.optimizer_cls_and_kwargs = optimizer("adamw")
        trainer.add_callback(Callback(trainer, backward_and_step=backward_and_step))
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_muon_uses_the_defaults_of_dpo_config(model_directory, tmp_path):
    trainer = build_trainer("DPO", model_directory, tmp_path)
    trainer.optimizer_cls_and_kwargs = optimizer("muon")
    groups = trainer.create_optimizer().param_groups
    assert {(group["lr"], group["weight_decay"]) for group in groups} == {(1e-6, 0)}
