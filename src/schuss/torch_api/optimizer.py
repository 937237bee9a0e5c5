"""The base class of every optimizer, built-in or not."""

__lazy_modules__ = ["schuss.torch_api.report", "schuss.torch_api.stats"]  # No step needs these.

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial
from typing import Any, Unpack, overload

import torch
from torch import Tensor, nn

from schuss import backends
from schuss._torch_internals import (
    disable_dynamo,
    get_load_hooks,
    get_save_hooks,
    is_called_by_zero_redundancy,
)
from schuss.backends.transfer import is_capturing
from schuss.groups import enable_analysis_cache, materialize_group_params, split_group_by_options
from schuss.lowering.config import GroupConfig
from schuss.lowering.sparse_options import check_sparse_embeddings
from schuss.options.global_norm import SKIPPED_STEPS
from schuss.options.overflow import FOUND_INF
from schuss.rules.hyperparameters import make_choice_parser
from schuss.rules.options import Options
from schuss.runtime.interrupts import SigintBlocker, UninterruptibleExitStack
from schuss.runtime.step_executor import StepExecutor
from schuss.runtime.step_result import StepResult
from schuss.schedules.optimizer_hooks import restore_schedulers_on_error
from schuss.torch_api import loss_scale, offloading, step_hooks, step_validation, wrappers
from schuss.torch_api.algorithm import Algorithm
from schuss.torch_api.checkpoint import exchange, loading, migration, pairing, saving
from schuss.torch_api.checkpoint.metadata import get_evaluation, get_metadata
from schuss.torch_api.checkpoint.rollback import restore_optimizer_on_error
from schuss.torch_api.ema import buffers, modes, swapping
from schuss.torch_api.ema.overwrites import WeightSamples
from schuss.torch_api.ema.trainer_check import check_lightning_callback, check_trainer_callback
from schuss.torch_api.gradient_hooks import GradientHooks
from schuss.torch_api.param_groups.builder import ParamGroupBuilder, build_defaults, check_shapes
from schuss.torch_api.param_groups.output_heads import select_int8_heads
from schuss.torch_api.param_groups.parser import ParamGroupParser
from schuss.torch_api.registry import resolve_algorithm
from schuss.torch_api.report import Report, build_report, format_explanation
from schuss.torch_api.state_access import StateAccess
from schuss.torch_api.stats import Stats, collect_norms
from schuss.torch_api.warnings import StepMonitor, record_skipped_steps

type Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


class Optimizer(torch.optim.Optimizer, Algorithm):
    """A `torch.optim.Optimizer` whose step is compiled from a rule.

    A subclass defines `rule` and `states`, and passes its hyperparameters to this constructor.

    Args:
        params: A module, or parameters or parameter groups as in `torch.optim`.
        defaults: The hyperparameters, as a dict or as the subclass constructor's `locals()`.
        **options: The `schuss.Options`, which every optimizer shares.

    >>> class SignSGD(schuss.Optimizer):
    ...     def __init__(self, params, lr=1e-3, **options):
    ...         super().__init__(params, {"lr": lr}, **options)
    ...
    ...     @staticmethod
    ...     def rule(w, g, *, lr):
    ...         return schuss.Update(lr * g.sign())
    >>> optimizer = SignSGD(torch.nn.Linear(4, 2), max_grad_norm=1.0)
    """

    grad_norm: Tensor | None = None
    """With clipping or skipping, the norm of all gradients at the last step, before clipping."""

    _is_built = False
    _is_under_zero_redundancy = False
    _had_unflattened_params = False  # Whether any group was more than a single vector.
    _is_in_averaged_block = False  # Inside `averaged()`.
    _pair_check: pairing.PairCheck | None = None  # Between a load and the next step.
    _weight_samples: WeightSamples | None = None  # With an implicit average, in training mode.
    _averaged_module: nn.Module | None = None  # Set with ema_buffers.

    def __init__(
        self, params: Params, defaults: Mapping[str, Any], **options: Unpack[Options]
    ) -> None:
        name = type(self).__name__
        if not hasattr(self, "rule"):
            raise TypeError(f"{name} has no rule: define it as a static method of a subclass")
        option_values: dict[str, Any] = dict(options)
        self.defaults = build_defaults(name, self.declaration, defaults, option_values)
        parse_backend = make_choice_parser("auto", *backends.BACKEND_NAMES)
        self._backend = parse_backend("backend", option_values.get("backend") or "auto")
        self._create_components(option_values)
        # A bad default is an error even if every group overrides it. Only lr may be left to them.
        self._group_parser.parse_new_group(
            self.defaults | ({"lr": 1.0} if self.defaults["lr"] is None else {})
        )
        self._is_under_zero_redundancy = is_called_by_zero_redundancy()
        if self._is_under_zero_redundancy and self.implicit_average:
            raise ValueError(
                f"{name}.eval() must reach all weights, but ZeroRedundancyOptimizer gives each "
                "rank only some. Use fully_shard (FSDP2)"
            )
        groups = self._group_builder.build_initial_groups(params, option_values)
        if self._group_parser.process_options["ema_buffers"]:
            self._averaged_module = self._group_parser.module_ref()
            if self._averaged_module is None:
                raise ValueError("ema_buffers needs the module: pass it as params, or add model=")
        with enable_analysis_cache():
            super().__init__(groups, self.defaults)
        self._is_built = True
        self._update_gradient_hooks()
        if base_width := self._group_builder.base_width:
            self._step_monitor.initialization_warnings = base_width.get_warnings()
        loss_scale.enable_amp_scaling(self)

    def _create_components(self, options: Mapping[str, Any]) -> None:
        """Create the helper objects, which are not pickled."""
        self._group_parser = ParamGroupParser(type(self), self.defaults, options)
        self._group_builder = ParamGroupBuilder(self._group_parser)
        self._executor = StepExecutor(backends.BackendSelector(self._backend))
        self._gradient_hooks = GradientHooks(self, self._executor.backend_selector)
        self._step_monitor = StepMonitor(expects_ema="ema_decay" not in options)
        self._overflow_monitor = loss_scale.OverflowMonitor(self)
        offloading.register_deserializer()

    def parts_of(self, group: dict[str, Any], model: nn.Module | None) -> list[dict[str, Any]]:
        """Split a new group into the groups to add, by default according to `keys_for`.

        Args:
            group: The parameter group that is being added.
            model: The module that the optimizer was given, if any.
        """
        algorithm_class = resolve_algorithm(group, type(self))
        defaults = self._group_parser.get_group_defaults(group)
        options = {} if model is None else algorithm_class.keys_for(model, group, defaults)
        return split_group_by_options(group, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which `parts_of` and `base_width` may split. On an error none is added.

        Args:
            param_group: The parameters under "params", and values that override the defaults.
        """
        params = materialize_group_params(param_group)
        if self._is_built:
            self._group_builder.check_lr_factors([param_group])
            self._group_builder.check_width_available(self.param_groups)
        prepared_group = self._group_builder.prepare_group(param_group, self._backend)
        self._synchronize_counters()
        initial_group_count = len(self.param_groups)
        try:
            for part in self.parts_of(prepared_group, self._group_parser.module_ref()):
                for subgroup in self._group_builder.split_by_width(part):
                    self._append_group(subgroup, prepared_group.keys())
        except BaseException:
            del self.param_groups[initial_group_count:]
            raise
        self._group_parser.initial_param_ids.append(list(map(id, params)))
        self._had_unflattened_params |= not wrappers.is_single_vector(params)
        if len(self.param_groups) == initial_group_count + 1:
            # As in torch, the user's dict is the group.
            param_group.update(self.param_groups[-1])
            self.param_groups[-1] = param_group
        if self._is_built:
            self._update_gradient_hooks(initial_group_count)

    def _update_gradient_hooks(self, first_group_index: int = 0) -> None:
        options = self._group_parser.process_options
        self._gradient_hooks.update_hooks(
            self.param_groups, options["grad_dtype"], options["grad_device"], first_group_index
        )

    def _append_group(self, param_group: dict[str, Any], user_keys: Set[str]) -> None:
        """Fill in the defaults of one group, validate it, and append it to `param_groups`."""
        group, config = self._group_builder.finalize_group(
            param_group, user_keys, self.param_groups
        )
        if self._is_under_zero_redundancy:
            wrappers.check_zero_redundancy_support(config.static)
        super().add_param_group(group)  # Converts the parameters to a list, and validates them.
        check_shapes(group, len(self.param_groups) - 1, config)
        check_sparse_embeddings(group["params"], config, self._group_parser.module_ref())
        heads = select_int8_heads(group, param_group.keys(), self._group_parser.module_ref())
        self._group_parser.int8_head_names.update(heads)

    # torch's constructor wraps the `step` of each class with this function.
    profile_hook_step = staticmethod(step_hooks.wrap_step)  # type: ignore[assignment]

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that computes the gradients and returns the loss, which `step`
                then returns.
        """
        self._check_training_mode()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._executor.lock, torch.set_grad_enabled(False):  # Faster than `no_grad`.
            if FOUND_INF in vars(self):
                with loss_scale.LossScaleContext(self) as loss_scale_context:
                    self._run_step(loss_scale_context)
                    self._overflow_monitor.record_step()
            else:
                self._overflow_monitor.overflow_count = 0
                self._run_step(None)
        return loss

    def _run_step(self, loss_scale_context: loss_scale.LossScaleContext | None) -> None:
        """Parse and validate the groups, then let the executor run the kernels."""
        groups = self.param_groups
        executor = self._executor
        configs = self._group_parser.parse_groups(groups)
        configs = loss_scale_context.add_overflow_check(configs) if loss_scale_context else configs
        self._begin_step(configs)
        self._group_builder.coverage.check_if_due(groups, executor.step_result.gradient_count)
        if not executor.has_gradients():
            if not executor.consume_backward_step():
                self._group_builder.coverage.check_parameters(groups)
                self._step_monitor.record_idle_step(groups)
            return
        self._check_step(configs)
        if loss_scale_context:
            loss_scale_context.unscale_gradients()
        grad_norm = executor.step(self.state, partial(self._finish_update, configs))
        if grad_norm is not None:
            self.grad_norm = grad_norm
            record_skipped_steps(
                groups,
                self.algorithm,
                executor.skip_counts,
                executor.step_result.get_nonfinite_parameters,
            )

    def _begin_step(self, configs: list[GroupConfig]) -> None:
        """Check weights loaded since the last step, and bind the executor to the groups."""
        groups = self.param_groups
        if (self._pair_check or self._weight_samples) and not is_capturing():
            self._check_weights()
        if self._executor.begin_step(groups, configs, get_metadata(groups, self.algorithm)):
            has_flat_shards = self._had_unflattened_params and wrappers.are_flat_shards(
                groups, self._group_parser.initial_param_ids
            )
            self._executor.alternates_flat_shards = has_flat_shards
            self._update_gradient_hooks()

    def _check_step(self, configs: list[GroupConfig]) -> None:
        """Raise if the step must not run. No weight has been updated yet."""
        groups = self.param_groups
        step_validation.check_groups(
            groups,
            configs,
            self.check_step,
            has_flat_shards=self._executor.alternates_flat_shards,
            is_under_zero_redundancy=self._is_under_zero_redundancy,
        )
        if not self._step_monitor.has_stepped:
            wrappers.check_share_work_support(groups, [config.static for config in configs])
            if self.has_average:
                check_lightning_callback(self)
            self._step_monitor.check_first_step(configs)

    def _finish_update(self, configs: list[GroupConfig], step_result: StepResult | None) -> None:
        """Update the buffers' EMA, and sample the new weights. With None, only create state."""
        if (module := self._averaged_module) is not None:
            buffers.update_buffer_ema(module, self.param_groups, configs, self.state, step_result)
        if self.implicit_average and step_result is not None:
            self._sample_weights(after_step=True)

    def _check_weights(self) -> None:
        """Before a step, handle weights that were loaded since the last one."""
        if self._pair_check:
            with self._open_mode_switch() as mode_switch:
                self._pair_check.check_weights(mode_switch)
            self._pair_check = None
        self._restart_overwritten_averages()

    def _sample_weights(self, *, after_step: bool = False) -> None:
        """Record samples of the weights, to detect later writes under an implicit average."""
        if self.implicit_average:
            self._weight_samples = WeightSamples.from_state(
                self.state, self.implicit_average[0], self._weight_samples, after_step=after_step
            )

    def _restart_overwritten_averages(self) -> None:
        """Restart an implicit average from the weights that were replaced in training mode."""
        samples = self._weight_samples
        if not (self.implicit_average and samples and self.training):
            return
        if written := samples.find_written():
            replaced, self._weight_samples = samples.classify_writes(written)
            for param in filter(self.state.get, replaced):
                if self._executor.locate_parameter(self.param_groups, param):
                    self.set_state(param, **{self.implicit_average[0]: param})
            self._sample_weights()

    def _synchronize_counters(self) -> None:
        """Wait for the counters on the device, and copy them into the groups' metadata."""
        skip_counts = self._executor.synchronize(get_metadata(self.param_groups, self.algorithm))
        record_skipped_steps(
            self.param_groups,
            self.algorithm,
            skip_counts,
            self._executor.step_result.get_nonfinite_parameters,
            suppress_error=True,
        )

    def _check_training_mode(self) -> None:
        if self._is_in_averaged_block or not modes.is_training(self.param_groups, type(self)):
            step_validation.check_evaluation_step(self, self._is_in_averaged_block)

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `skip_nonfinite` has skipped. Reading it synchronizes."""
        self._synchronize_counters()
        return int(get_metadata(self.param_groups, self.algorithm)[SKIPPED_STEPS])

    def get_state(self, param: Tensor) -> dict[str, Tensor]:
        """Return a parameter's state as float tensors, which may share memory with the state.

        Args:
            param: A parameter of this optimizer. Quantized state is dequantized.
        """
        with self._open_state_access() as access:
            return access.read_state(param)

    def set_state(self, param: Tensor, /, **tensors: Tensor | float) -> None:
        """Overwrite part of a parameter's state, and initialize any state that it lacks.

        Args:
            param: A parameter of this optimizer.
            **tensors: The new values by state name. They are copied into the storage format.
        """
        with self._open_state_access() as access:
            access.write_state(param, tensors)

    def set_weights(self, weights: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Overwrite parameters, and discard the stale copies that FSDP2 has gathered.

        Args:
            weights: Pairs of a parameter and its new value.
        """
        with self._executor.lock:
            self._restart_overwritten_averages()
            swapping.set_weights(weights)
            if self._weight_samples:
                self._sample_weights()

    @contextmanager
    def _open_state_access(self) -> Iterator[StateAccess]:
        with self._executor.lock, torch.inference_mode(False), torch.no_grad():
            yield StateAccess(self.param_groups, self.state, self._group_parser, self._executor)

    @contextmanager
    def _open_mode_switch(self) -> Iterator[modes.ModeSwitch]:
        with self._open_state_access() as access:
            yield modes.ModeSwitch(access, self._averaged_module)

    @property
    def has_average(self) -> bool:
        """Whether `eval()` has averaged weights to load: an EMA, or Schedule-Free's average."""
        return any(modes.get_average_key(group, type(self)) for group in self.param_groups)

    @property
    def training(self) -> bool:
        """Whether the optimizer is in training mode. Without an average it always is."""
        return modes.is_training(self.param_groups, type(self))

    def train(self) -> None:
        """Restore the training weights exactly. In training mode this does nothing.

        A weight or buffer that was overwritten in evaluation mode keeps its new value, and its
        average restarts from that value. With sharded weights, call this method on all ranks.
        """
        if self.has_average:
            check_trainer_callback(self)
            self._enter_training(keep_overwritten=True)

    def _enter_training(self, *, keep_overwritten: bool) -> None:
        if not self.training:
            with self._open_mode_switch() as mode_switch, SigintBlocker():
                mode_switch.enter_training(keep_overwritten=keep_overwritten)
                self._sample_weights()

    def eval(self) -> None:
        """Load the averaged weights into the model. Without an average, this does nothing.

        The optimizer state, and so `state_dict()`, keeps the training weights. `step()` raises an
        error until `train()` restores them. In evaluation mode, this does nothing.

        >>> optimizer = schuss.AdamW(torch.nn.Linear(4, 2), ema_decay=0.999)
        >>> optimizer.eval()
        >>> optimizer.training
        False
        """
        if not (self.training and self.has_average):
            return
        check_trainer_callback(self)
        if self._is_under_zero_redundancy or self._executor.alternates_flat_shards:
            raise RuntimeError(
                "eval() and averaged() need all weights, but ZeroRedundancyOptimizer "
                "gives each rank only some, and DeepSpeed only flat copies. Use fully_shard "
                "(FSDP2), or keep the average with torch.optim.swa_utils.AveragedModel"
            )
        with self._open_mode_switch() as mode_switch:
            self._restart_overwritten_averages()
            mode_switch.enter_evaluation()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Run a block in evaluation mode, and then return to the previous mode.

        The training weights are restored even if the block overwrites them, and so are the buffers
        of a module that the optimizer was given.
        """
        if not self.has_average:
            raise RuntimeError(
                "there is no average: build the optimizer with ema_decay, such as 0.999"
            )
        with UninterruptibleExitStack() as exit_stack:
            exit_stack.callback(setattr, self, "_is_in_averaged_block", self._is_in_averaged_block)
            self._is_in_averaged_block = True
            exit_stack.enter_context(buffers.preserve_buffers(self._group_parser.module_ref()))
            if self.training:
                exit_stack.callback(self._enter_training, keep_overwritten=False)
            self.eval()
            yield

    def averaged_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Return a copy of the model's state dict, with the averaged values.

        Args:
            model: The module whose parameters this optimizer updates.
        """
        param_ids = {id(param) for group in self.param_groups for param in group["params"]}
        if param_ids.isdisjoint(map(id, model.parameters())):
            raise ValueError(f"this optimizer has none of the weights of {type(model).__name__}")
        with self.averaged():
            return copy.deepcopy(model.state_dict())

    @property
    def track_stats(self) -> bool:
        """Whether steps measure the norms for `stats()`. It can be set between steps."""
        return bool(self._group_parser.process_options["track_stats"])

    @track_stats.setter
    def track_stats(self, value: bool) -> None:
        self._group_parser.set_process_option("track_stats", value)

    def stats(self) -> Stats:
        """Return the gradient, update and weight norms of each tensor in the last step, by name."""
        with self._executor.lock:
            measurements = collect_norms(self._executor.step_result)
        return Stats(measurements, self._group_parser.get_layer_indices())

    def report(self) -> Report:
        """Return each group's roles, size and backend, and the memory needed on each device."""
        configs = [
            self._group_parser.parse_group(group, strict=False) for group in self.param_groups
        ]
        execution_info = self._executor.get_execution_info()
        module = self._group_parser.module_ref()
        return build_report(self.param_groups, configs, self.state, execution_info, module)

    def explain(self, *, code: bool = False) -> str:
        """Return a description of the last step's operations and of the traced programs.

        Args:
            code: Return the generated source code instead.
        """
        return format_explanation(self._executor, code=code)

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the groups. As in torch, the tensors are not copies."""
        pre_hooks, post_hooks = get_save_hooks(self)
        for hook in pre_hooks:
            hook(self)
        with self._executor.lock, torch.no_grad():
            self._synchronize_counters()
            self._restart_overwritten_averages()
            checkpoint = saving.build_state_dict(
                self.param_groups, self.state, self._group_parser, self._executor
            )
            if self.has_average and self.training:
                with self._open_mode_switch() as mode_switch:
                    pairing.save_checksums(checkpoint, mode_switch, self._pair_check)
        for hook in post_hooks:
            checkpoint = hook(self, checkpoint) or checkpoint
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint. On an error the optimizer is unchanged.

        Args:
            state_dict: The `state_dict()` of an optimizer of schuss, torch or a supported library.
        """
        if self._is_in_averaged_block:
            raise RuntimeError(
                "a checkpoint that is loaded inside `with optimizer.averaged()` would be lost at "
                "its end"
            )
        self._executor.cuda_graph_resources.check_load_allowed()
        pre_hooks, post_hooks = get_load_hooks(self)
        for hook in pre_hooks:
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        with self._open_mode_switch() as mode_switch:
            self._synchronize_counters()
            loaded = loading.load_checkpoint(
                state_dict,
                self.param_groups,
                self.state,
                self._group_parser,
                self._executor.backend_selector,
            )
            # A load that ends evaluation mode must not leave the old average in the model.
            ends_evaluation = not self.training and modes.is_training(loaded.groups, type(self))
            training_values = mode_switch.list_training_values() if ends_evaluation else []
        with (
            restore_optimizer_on_error(self, self._invalidate_caches),
            restore_schedulers_on_error(post_hooks),
        ):
            self._apply_checkpoint(loaded)
            for hook in post_hooks:
                hook(self)
        swapping.set_weights(training_values)
        self._step_monitor.initialization_warnings = []  # The loaded weights are already trained.

    def _apply_checkpoint(self, loaded: loading.LoadedCheckpoint) -> None:
        """Replace the groups and the state, and schedule a check of the model's weights."""
        with self._open_state_access():
            loading.install_groups(self, loaded)
            state = defaultdict(dict, loaded.state)
            self.__setstate__({"state": state, "param_groups": self.param_groups})
        self._weight_samples = None  # The checkpoint's weights may be loaded before it or after.
        with self._open_mode_switch() as mode_switch:
            checksums = loaded.checksums
            if not self.training:
                checksums = pairing.compute_checksums(mode_switch)
            self._pair_check = pairing.PairCheck(checksums) if self.has_average else None

    def _invalidate_caches(self) -> None:
        """Make the executor and the gradient hooks follow replaced groups and state."""
        self._executor.invalidate()
        self._update_gradient_hooks()

    def load_from(self, other: torch.optim.Optimizer) -> None:
        """Copy the state and the hyperparameters of another optimizer of the same tensors.

        Args:
            other: An optimizer of schuss, torch or a supported library. Its groups may differ:
                parameters are matched by identity, and each keeps its hyperparameters.

        >>> model = torch.nn.Linear(4, 2)
        >>> schuss.AdamW(model).load_from(torch.optim.AdamW(model.parameters()))
        """
        self.load_state_dict(
            exchange.build_checkpoint_from_optimizer(other, self.param_groups, self._group_parser)
        )

    def export(self) -> dict[str, Any]:
        """Return a state dict for `torch.optim`, with float state and `lr_mult` folded into `lr`.

        Options that change the update rule are an error. A warning lists the other options that
        torch lacks, such as clipping or the EMA. As in `state_dict()`, tensors are not copied.

        >>> optimizer = schuss.AdamW(torch.nn.Linear(4, 2))
        >>> groups = [{"params": group["params"]} for group in optimizer.param_groups]
        >>> torch.optim.AdamW(groups).load_state_dict(optimizer.export())
        """
        if any(map(get_evaluation, self.param_groups)):
            raise RuntimeError(
                "export() in evaluation mode would let torch train from the average: call "
                "optimizer.train() first"
            )
        self._synchronize_counters()
        with self._open_state_access() as access:
            return exchange.build_torch_state_dict(
                self.param_groups, self._group_parser, access.read_state
            )

    def __getstate__(self) -> dict[str, Any]:
        self._synchronize_counters()
        self._restart_overwritten_averages()
        attributes = {
            "_backend": self._backend,
            "_own": self._group_parser.process_options,
            "_int8_head_names": self._group_parser.int8_head_names,
            "grad_norm": self.grad_norm,
            "_averaged_module": self._averaged_module,
        }
        return super().__getstate__() | attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_executor" in vars(self):
            self._executor.invalidate()
        else:
            self._create_components({"ema_decay": None} | vars(self).pop("_own", {}))
            self._group_parser.int8_head_names.update(vars(self).pop("_int8_head_names", ()))
            self.defaults.update(migration.complete_defaults(self.defaults, type(self)))
            for group in self.param_groups:
                if not migration.is_deserialized(group):
                    group.update(self._group_parser.translate_keys(group))
            if self._averaged_module is not None:
                self._group_parser.module_ref = weakref.ref(self._averaged_module)
            self._is_built = True
            loss_scale.enable_amp_scaling(self)
        self.state.update(
            offloading.mark_offloaded_entries(self.param_groups, self.state, self._group_parser)
        )
        self._update_gradient_hooks()
