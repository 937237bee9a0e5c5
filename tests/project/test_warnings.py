"""Every warning is a `SchussWarning`, and is attributed to the user's line."""

import linecache
from functools import partial
from types import FunctionType

import pytest
import torch

import schuss
from schuss._warnings import emit_warning


def assert_warning_location(records, source_text):
    """Assert that there is one warning of ours, from a line of this file with `source_text`."""
    (record,) = [record for record in records if record.category is schuss.SchussWarning]
    assert record.filename == __file__
    assert source_text in linecache.getline(record.filename, record.lineno)


def create_frozen_optimizer(model):
    """Return an optimizer whose first step warns that all parameters are frozen."""
    optimizer = schuss.SGD(model.parameters(), lr=0.1)
    model.requires_grad_(False)
    return optimizer


def wrap_in_module(function, module_name):
    """Return a function that calls `function` from a frame of the module `module_name`."""
    code = compile("function()", f"{module_name}.py", "eval")
    return FunctionType(code, {"__name__": module_name, "function": function})


@pytest.mark.parametrize("depth", [0, 1, 50])
@pytest.mark.parametrize("module_name", ["schuss.runtime", "torch.optim", "trl.trainer", "copy"])
def test_library_frames_are_skipped_at_any_depth(module_name, depth):
    function = partial(emit_warning, "message")
    for _ in range(depth):
        function = wrap_in_module(function, module_name)
    with pytest.warns(schuss.SchussWarning) as records:
        function()
    assert_warning_location(records, "function()")


def test_user_module_whose_name_starts_like_a_library_is_not_skipped():
    function = wrap_in_module(partial(emit_warning, "message"), "torch_experiments")
    with pytest.warns(schuss.SchussWarning) as records:
        function()
    assert [record.filename for record in records] == ["torch_experiments.py"]


def test_step_warning_points_at_the_step_call():
    optimizer = create_frozen_optimizer(torch.nn.Linear(2, 2))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)  # Adds a wrapper around step().
    with pytest.warns(schuss.SchussWarning, match="frozen") as records:
        scheduler.optimizer.step()
    assert_warning_location(records, "optimizer.step()")


def test_kernel_result_warning_points_at_the_step_call():
    param = torch.zeros(2, requires_grad=True)
    param.grad = torch.full((2,), torch.inf)
    optimizer = schuss.SGD([param], lr=0.1, skip_nonfinite=True)
    with pytest.warns(schuss.SchussWarning, match="skipped") as records:
        optimizer.step()
    assert_warning_location(records, "optimizer.step()")


class NonFiniteModel(torch.nn.Linear):
    """Has an infinite gradient, so that `skip_nonfinite` warns."""

    def forward(self, inputs):
        return {"loss": super().forward(inputs).sum() * torch.inf}


@pytest.mark.slow
def test_warning_under_trainer_points_at_the_train_call(tmp_path):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    model = NonFiniteModel(2, 2)
    optimizer = schuss.SGD(model.parameters(), lr=0.1, skip_nonfinite=True)
    arguments = TrainingArguments(tmp_path, max_steps=1, save_strategy="no", use_cpu=True)
    dataset = [{"inputs": torch.ones(2)}]
    try:
        trainer = Trainer(model, arguments, train_dataset=dataset, optimizers=(optimizer, None))
        with pytest.warns(schuss.SchussWarning, match="skipped") as records:
            trainer.train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert_warning_location(records, "trainer.train()")


@pytest.mark.slow
def test_warning_under_lightning_points_at_the_fit_call():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = NonFiniteModel(2, 2)

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return schuss.SGD(self.parameters(), lr=0.1, skip_nonfinite=True)

    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True)
    with pytest.warns(schuss.SchussWarning, match="skipped") as records:
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(1, 2)))
    assert_warning_location(records, "trainer.fit(")
