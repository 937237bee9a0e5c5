"""Each script in examples/ trains its model, and its saved files reproduce the result."""

import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.frameworks import reset_accelerate
from support.pages import ROOT

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr("common.DEVICE", "cpu")


@pytest.fixture
def common():
    return importlib.import_module("common")


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Return a function that runs a script as `__main__`, and returns what it printed."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        reset_accelerate()
        return capsys.readouterr().out

    return run_script


@pytest.fixture
def optimizers():
    """Yield a list that gets the optimizer of each step."""
    stepped = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer)):
        yield stepped


def parse_metric(output, name):
    return float(re.search(rf"^{name}: (\S+)", output, re.MULTILINE)[1])


def compute_unigram_entropy(common):
    """Return the loss of the best model of the manual's bytes that ignores the context."""
    counts = torch.tensor(list(common.MANUAL_TEXT.encode())).bincount()
    return torch.special.entr(counts / counts.sum()).sum().item()


def compute_exported_text_loss(common, directory):
    _, sequences = common.load_token_sequences(AutoTokenizer.from_pretrained(directory))
    model = AutoModelForCausalLM.from_pretrained(directory)
    return model(sequences, labels=sequences).loss.item()


def compute_completion_losses(model, tokenizer, prompts, completions):
    """Return the mean loss over the tokens of each completion."""
    losses = []
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens = tokenizer(prompt + completion + tokenizer.eos_token, return_tensors="pt").input_ids
        labels = tokens.clone()
        labels[:, : len(tokenizer(prompt).input_ids)] = -100
        losses.append(model(tokens, labels=labels).loss.item())
    return torch.tensor(losses)


def compute_parity_loss(common, model):
    rows = common.load_parity_dataset()["test"]
    tokenizer = common.build_tokenizer()
    return compute_completion_losses(model, tokenizer, rows["prompt"], rows["completion"]).mean()


@pytest.mark.filterwarnings("error::schuss.SchussWarning")
@pytest.mark.parametrize("arguments", [(), ("--tie-embeddings",)], ids=["untied", "tied"])
def test_pretrain_learns_and_its_export_has_the_same_loss(
    arguments, run_example, common, optimizers
):
    loss = parse_metric(run_example("pretrain.py", "--steps=40", *arguments), "loss after")
    assert loss < compute_unigram_entropy(common) - 0.3
    assert compute_exported_text_loss(common, "runs/pretrain") == pytest.approx(loss, abs=1e-4)
    assert optimizers[-1].report().widths == (64, 128)


@pytest.mark.filterwarnings("error::schuss.SchussWarning")
def test_moe_learns_with_muon_for_experts_and_adamw_for_routers(run_example, common, optimizers):
    loss = parse_metric(run_example("moe.py"), "loss after")
    assert loss < compute_unigram_entropy(common) - 0.3
    assert compute_exported_text_loss(common, "runs/moe") == pytest.approx(loss, abs=1e-4)
    state_by_shape = {param.shape: state for param, state in optimizers[-1].state.items()}
    assert "exp_avg_sq" in state_by_shape[4, 64]  # a router
    assert "momentum_buffer" in state_by_shape[4, 256, 64]  # gate_up_proj
    assert "momentum_buffer" in state_by_shape[4, 64, 128]  # down_proj


def test_sft_learns_in_about_four_bytes_and_resumes_exactly(run_example, common, optimizers):
    run_example("sft.py")
    model = AutoModelForCausalLM.from_pretrained("runs/sft")
    assert compute_parity_loss(common, model) < 0.3  # The initial loss exceeds 5.
    (memory,) = optimizers[-1].report().devices
    assert (memory.total_bytes - memory.workspace_bytes) / model.num_parameters() < 4.5

    optimizers.clear()
    run_example("sft.py", "--resume=runs/sft/checkpoint-20", "--output-directory=resumed")
    assert len(optimizers) == 20
    expected = load_file("runs/sft/model.safetensors")
    torch.testing.assert_close(load_file("resumed/model.safetensors"), expected, rtol=0, atol=0)


def test_dpo_export_prefers_the_chosen_answers_more_than_the_reference(run_example, common):
    assert parse_metric(run_example("dpo.py"), "loss after") < 0.3  # It starts at log 2.
    rows = common.load_parity_dataset(preferences=True)["test"]
    tokenizer = common.build_tokenizer()
    margins = []
    for directory in ("runs/dpo", "runs/dpo/base-model"):
        model = AutoModelForCausalLM.from_pretrained(directory)
        chosen, rejected = (
            compute_completion_losses(model, tokenizer, rows["prompt"], rows[column])
            for column in ("chosen", "rejected")
        )
        margins.append(rejected - chosen)
    assert (margins[0] > margins[1]).float().mean() > 0.85


def test_qlora_adapters_lower_the_loss_of_the_quantized_model(run_example, common):
    from peft import PeftModel

    loss = parse_metric(run_example("qlora.py"), "loss after")
    model = importlib.import_module("qlora").load_quantized_model("runs/qlora/base-model")
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert compute_parity_loss(common, model) > 2 * loss
    model = PeftModel.from_pretrained(model, "runs/qlora")
    assert compute_parity_loss(common, model).item() == pytest.approx(loss, rel=0.05)


def test_offload_trains_on_a_cpu(run_example, common):
    output = run_example("offload.py")
    loss = parse_metric(output, "loss after")
    assert loss < 0.6 * parse_metric(output, "loss before")
    assert compute_exported_text_loss(common, "runs/offload") == pytest.approx(loss, abs=1e-4)


def test_offload_dry_run_needs_only_the_config(run_example):
    from transformers import LlamaConfig

    config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    config.save_pretrained("llama-8b")
    output = run_example("offload.py", "--model=llama-8b", "--dry-run")
    total_bytes = re.search(r"^meta .* (\S+)$", output, re.MULTILINE)[1].replace(",", "")
    assert 2 * 8.03e9 < int(total_bytes) < 18e9


def test_diffusion_exports_the_ema_and_resumes_exactly(run_example):
    averages = {}

    def update_reference_ema(optimizer, *_):
        for group in optimizer.param_groups:
            for name, param in zip(group["param_names"], group["params"], strict=True):
                step = int(optimizer.state[param]["step"])
                decay = (1 + step) / (10 + step)
                weight = param.detach().double()
                averages[name] = decay * averages.get(name, weight) + (1 - decay) * weight

    with register_optimizer_step_post_hook(update_reference_ema):
        output = run_example("diffusion.py")
    assert parse_metric(output, "loss after") < 0.3  # Predicting zero noise gives 1.
    weights_path = "unet/diffusion_pytorch_model.safetensors"
    exported = load_file(f"runs/diffusion/{weights_path}")
    torch.testing.assert_close(exported, averages, rtol=0, atol=1e-5, check_dtype=False)

    run_example("diffusion.py", "--resume=runs/diffusion/step-30", "--output-directory=resumed")
    assert not Path("resumed/step-30").exists()
    torch.testing.assert_close(load_file(f"resumed/{weights_path}"), exported, rtol=0, atol=0)


def test_lars_classifies_held_out_digits(run_example):
    assert parse_metric(run_example("lars.py"), "test accuracy") > 0.93


def test_sparse_embeddings_learn_and_unused_rows_do_not_change(run_example, common):
    loss = parse_metric(run_example("sparse_embeddings.py"), "loss after")
    assert loss < compute_unigram_entropy(common) - 1
    torch.manual_seed(0)
    initial_table = importlib.import_module("sparse_embeddings").NgramModel().table.weight
    is_changed = (torch.load("runs/sparse/model.pt")["table.weight"] != initial_table).any(1)
    assert 0.01 < is_changed.float().mean() < 0.2


def test_custom_rule_converges_on_the_llvm_backend(run_example):
    output = run_example("own_rule.py")
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 100
    assert len(re.findall(r"llvm$", output, re.MULTILINE)) == 2


def test_short_demo_run_converges_and_saves_a_plot(run_example):
    output = run_example("digits.py", "--steps", "120")
    assert float(re.findall(r"held-out images: ([\d.]+)%", output)[0]) > 80
    assert Path("runs/demo.png").stat().st_size > 10_000
