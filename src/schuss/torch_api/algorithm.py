"""The attributes and hooks with which a subclass of `Optimizer` declares its algorithm."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from schuss.options import OPTIONS
from schuss.rules.declaration import Rule, State, Update
from schuss.rules.hyperparameters import Limit
from schuss.rules.orthogonal import add_layout_keys


class Algorithm:
    """Validates a subclass's rule and attributes when it is defined, and stores `declaration`."""

    rule: ClassVar[Callable[..., Update]]
    """A pure static method: `(w, g, state..., step, hyperparameters...) -> Update`, by name."""
    states: ClassVar[Mapping[str, State]] = {}
    """The state that the rule keeps between steps, by name."""
    limits: ClassVar[Mapping[str, Limit]] = {}
    """The valid range of each hyperparameter, such as "[0, 1)"."""
    switches: ClassVar[tuple[str, ...]] = ()
    """Hyperparameters that the rule receives as None while they are 0, so that it can skip work."""
    integers: ClassVar[tuple[str, ...]] = ()
    """Hyperparameters that the rule receives as Python ints. A new value causes a retrace."""
    lazy: ClassVar[bool] = False
    """Whether elements that a sparse gradient omits keep their weight and state unchanged."""
    uses_weight_layout: ClassVar[bool] = False
    """Whether groups have the keys `flatten` and `transposed`, which `orthogonalize` applies."""
    variants: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Algorithms whose checkpoints load into each other, with the values that distinguish them."""
    no_decay_keys: ClassVar[Mapping[str, Any]] = {}
    """Additional values for the groups of a module that are exempt from weight decay."""
    implicit_average: ClassVar[tuple[str, Callable[[Mapping[str, Any]], float]] | None] = None
    """For a rule with its own average: a state's name, and a function from a group to a weight.

    `eval()` gives `lerp(w, state, weight)`. The rule declares the shared state `train_mode`.
    """
    algorithm: ClassVar[str]
    """The algorithm's name in checkpoints. The default is the class that defines the rule."""
    declaration: ClassVar[Rule]
    """The rule and its attributes above, validated when the class is defined."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "rule" in vars(cls) and "algorithm" not in vars(cls):
            cls.algorithm = cls.__name__
        if "rule" in vars(cls) and "width_factors" not in vars(cls):  # Valid for one rule only.
            cls.width_factors = staticmethod(Algorithm.width_factors)  # type: ignore[method-assign]
        if hasattr(cls, "rule"):
            cls.declaration = Rule.from_declaration(
                name=cls.algorithm,
                function=cls.rule,
                states=cls.states,
                limits=cls.limits,
                switches=cls.switches,
                integers=cls.integers,
                lazy=cls.lazy,
                check=cls.check_group,
                reserved=[name for option in OPTIONS for name in option.states],
            )
            if cls.uses_weight_layout:
                cls.declaration = add_layout_keys(cls.declaration)

    @staticmethod
    def width_factors(
        group: Mapping[str, Any], outputs: float, inputs: float
    ) -> Mapping[str, float] | None:
        """Return the factor on `lr` and on other hyperparameters. Override it to support µP.

        The update should be `1 / inputs` times as large as in the base model, given a gradient
        that is `1 / outputs` times as large. None means that `base_width` is not supported.

        Args:
            group: The parameter group, before scaling.
            outputs: The weight's number of outputs, divided by that in the base model.
            inputs: The weight's number of inputs, divided by that in the base model.
        """
        return None

    @staticmethod
    def check_group(group: Mapping[str, Any]) -> None:
        """Raise ValueError if the values in `group` conflict. The default accepts all."""

    def check_step(self, group: Mapping[str, Any]) -> None:
        """Raise if `group` is valid but must not be updated now. The default accepts all."""

    @staticmethod
    def translate_group(group: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `group` with any alias keys replaced. The default returns it unchanged.

        It is called when a group is added or loaded, and the values of the result are written
        into the group. Use `check_step` to reject later changes to the translated keys.
        """
        return group

    @staticmethod
    def keys_for(
        model: nn.Module, group: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> dict[Tensor, dict[str, Any]]:
        """Return group keys for individual weights, which then get separate groups.

        Args:
            model: The module that the optimizer was given.
            group: The parameter group that is being added.
            defaults: The defaults of the group's algorithm.
        """
        return {}
