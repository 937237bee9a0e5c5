"""The base class of the optimizers that update hidden matrices, and use AdamW for the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, Unpack

from torch import Tensor, nn

from schuss.groups import (
    ParameterSelector,
    Role,
    find_conv1d_params,
    find_transposed_weights,
    infer_roles,
    materialize_group_params,
    normalize_param_groups,
    resolve_model,
    split_group_by_options,
)
from schuss.language import Optimizer, Options, Params

Group = dict[str, Any]

ADAMW_BY_SHAPE = "by_shape"
"""As a new group's `adamw`: there are no roles, so select the rule of each weight by its shape."""

_DEFAULTS = dict(adamw=False, adamw_lr=None, adamw_betas=(0.9, 0.95), adamw_eps=1e-8)
_ADAMW_REPLACEMENTS = {"adamw_lr": "lr or lr_mult", "adamw_betas": "betas", "adamw_eps": "eps"}
_LIMITS: Group = {
    "adamw_lr": "[0, inf) or None",
    "adamw_betas": ("[0, 1)", "[0, 1)"),
    "adamw_eps": "[0, inf)",
}


class MatrixOptimizer(Optimizer):
    """An `Optimizer` whose rule updates the weight matrices of hidden layers.

    If `params` is a module, its embeddings, output head and vectors (biases and normalization
    weights) use AdamW. Otherwise, mark the groups of such parameters with `adamw=True`.

    AdamW's learning rate is a fixed multiple of `lr`, so any scheduler applies to every weight.
    The multiple is `adamw_lr / lr` if `adamw_lr` is given, and otherwise `adamw_ratio`.

    Args:
        params: A module, or an iterable of parameters, named parameters or parameter groups.
        defaults: The hyperparameters of the rule, as for `Optimizer`.
        **options: The shared `schuss.Options`, and `adamw_lr`, `adamw_betas` and `adamw_eps`,
            which become the `lr`, `betas` and `eps` of the weights that use AdamW.

    >>> class Orthogonal(schuss.MatrixOptimizer):
    ...     def __init__(self, params, lr=1e-3, **options):
    ...         super().__init__(params, {"lr": lr}, **options)
    ...
    ...     @staticmethod
    ...     def rule(w, g, *, lr):
    ...         return schuss.Update(lr * schuss.orthogonalize(g, scale="match_rms_adamw"))
    >>> model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3)))
    >>> [(row.algorithm, row.roles) for row in Orthogonal(model).report().rows]
    [('Orthogonal', ('hidden',)), ('AdamW', ('embedding', 'head'))]
    """

    # These two are set only while the constructor adds its groups.
    _module_roles: Mapping[Tensor, Role] | None = None
    _params_with_matrix_lr: Set[Tensor] = frozenset()

    uses_weight_layout = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        cls.limits = {**_LIMITS, **cls.limits}
        super().__init_subclass__(**kwargs)

    def __init__(
        self, params: Params, defaults: Mapping[str, Any], **options: Unpack[Options]
    ) -> None:
        model = resolve_model(params, options)
        roles = {} if model is None else infer_roles(model)
        self._module_roles = roles
        if model is not None:
            groups = []
            if model is not params:
                groups = normalize_param_groups(params)
                params = groups  # The original may be an iterator, which is now exhausted.
            self._params_with_matrix_lr = _find_params_with_matrix_lr(
                groups, options.get("overrides"), model, roles
            )
        super().__init__(params, _DEFAULTS | dict(defaults), **options)
        self._module_roles = None
        self._params_with_matrix_lr = frozenset()
        has_no_hidden_matrix = model is not None and "hidden" not in roles.values()
        if has_no_hidden_matrix and all(group["adamw"] for group in self.param_groups):
            raise ValueError(
                f"the module has no hidden matrix between its first and last layer, so "
                f"{self.algorithm} would leave all of it to AdamW. Use schuss.AdamW, or select a "
                "weight with overrides={name: {'adamw': False}}"
            )

    @staticmethod
    def keys_for(
        model: nn.Module, group: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> dict[Tensor, dict[str, Any]]:
        """Return the `flatten` and `transposed` that each weight's module implies."""
        transposed_params = find_transposed_weights(model)
        conv1d_params = find_conv1d_params(model)
        # Only the group's weights are visited, but a subclass may add keys for any other.
        keys_by_param: dict[Tensor, dict[str, Any]] = defaultdict(
            dict, {param: {} for param in materialize_group_params(dict(group))}
        )
        for param, keys in keys_by_param.items():
            if "flatten" in defaults and group.get("flatten") is None:
                is_conv1d = param in conv1d_params
                if is_conv1d or defaults["flatten"] is None:
                    keys["flatten"] = is_conv1d
            if (
                "transposed" in defaults
                and "transposed" not in group
                and param in transposed_params
            ):
                keys["transposed"] = True
        return keys_by_param

    @staticmethod
    def adamw_ratio(group: Mapping[str, Any]) -> float:
        """Return AdamW's learning rate over the rule's. Override it if their scales differ."""
        return 1.0

    @staticmethod
    def translate_group(group: Mapping[str, Any]) -> Mapping[str, Any]:
        """Translate `adamw=True` and the `adamw_*` keys to the keys of `algorithm="adamw"`."""
        adamw = _parse_adamw_flag(group)
        algorithm = group.get("algorithm")
        if not adamw and algorithm is None:
            return group
        is_adamw = algorithm is None or str(algorithm).lower() == "adamw"
        if adamw not in (None, is_adamw):
            raise ValueError(f"adamw={adamw} contradicts algorithm={algorithm!r}. Set only one")
        if not is_adamw:
            return group
        if algorithm and group.get("adamw_lr") is not None:
            raise ValueError("adamw_lr is read only when a group is added: change lr or lr_mult")
        changes: Group = {} if algorithm else {"algorithm": "adamw", "adamw_lr": None}
        for key in ("betas", "eps"):
            if group.get(f"adamw_{key}") is not None:
                changes |= {key: group[f"adamw_{key}"], f"adamw_{key}": None}
        return {**group, **changes} if changes else group

    def check_step(self, group: Mapping[str, Any]) -> None:
        """Raise if a key that is read only when a group is added was changed afterwards."""
        is_adamw = str(group.get("algorithm")).lower() == "adamw"
        if (adamw := _parse_adamw_flag(group)) not in (None, is_adamw):
            raise ValueError(
                f"adamw={adamw} contradicts the algorithm that the group was added with. To change "
                "the algorithm, build a new optimizer"
            )
        for key, replacement in _ADAMW_REPLACEMENTS.items() if is_adamw else ():
            if group.get(key) is not None:
                raise ValueError(
                    f"{key}={group[key]} is read only when a group is added: change {replacement}"
                )

    def parts_of(self, group: Group, model: nn.Module | None) -> list[Group]:
        """Split a new group into groups for the matrix rule and groups for AdamW."""
        if "use_muon" in group:
            group = {"adamw": not group["use_muon"]} | group
        if group.get("use_fallback"):  # timm's key.
            group = {"adamw": True} | group
        if isinstance(group.get("adamw"), str) and group["adamw"] == ADAMW_BY_SHAPE:
            return self._split_by_shape(group)
        has_adamw_lr = "lr" in group
        if group.get("algorithm") is not None:
            if str(group["algorithm"]).lower() != "adamw":
                return super().parts_of(group, model)
            return [self._make_adamw_group({"adamw": None} | group, has_adamw_lr)]
        if _parse_adamw_flag({**self.defaults, **group}):
            return [self._make_adamw_group(group | {"adamw": True}, has_adamw_lr)]

        params = materialize_group_params(group)
        adamw_params = [] if "adamw" in group else self._select_adamw_params(params, group, model)
        keys = {}
        if model is not None and len(adamw_params) < len(params):
            keys = self.keys_for(model, group, self.defaults)
        if "betas" in group.keys() - self.defaults.keys() and not adamw_params:
            raise ValueError(f"{self.algorithm} has no betas: they are for a group with adamw=True")
        # An lr that also applies to hidden matrices is theirs, and AdamW uses a multiple of it.
        has_adamw_lr &= len(adamw_params) == len(params)
        has_adamw_lr &= self._params_with_matrix_lr.isdisjoint(adamw_params)
        parts = split_group_by_options(
            group, keys | {param: {"adamw": True} for param in adamw_params}
        )
        return [
            self._make_adamw_group(part, has_adamw_lr) if part.get("adamw") else part
            for part in parts
        ]

    def _split_by_shape(self, group: Group) -> list[Group]:
        """Give AdamW the weights with one output or input: vectors, tokens and depthwise filters.

        Like timm's Muon, this assumes that a weight with three dimensions is a Conv1d's.
        """
        keys_by_param: dict[Tensor, Group] = {}
        for param in materialize_group_params(group):
            if param.ndim < 2 or 1 in param.shape[:2]:
                keys_by_param[param] = {"adamw": True}
            elif param.ndim == 3 and "flatten" in self.defaults:
                keys_by_param[param] = {"flatten": True}
        parts = split_group_by_options(group | {"adamw": False}, keys_by_param)
        return [
            self._make_adamw_group(part, has_adamw_lr=False) if part["adamw"] else part
            for part in parts
        ]

    def _select_adamw_params(
        self, params: list[Any], group: Group, model: nn.Module | None
    ) -> list[Any]:
        """Return the parameters that use AdamW: by role, or by shape if the role is unknown."""
        roles = self._module_roles or ({} if model is None else infer_roles(model))
        vectors = set()
        if not {**self.defaults, **group}.get("precondition_1d"):
            vectors = {param for param in params if param not in roles and _is_vector(param)}
        has_lost_roles = model is None and self._module_roles is None and self._has_adamw_matrices()
        if model is None and (vectors or has_lost_roles):
            reason = "the parameters include vectors" if vectors else "a copy does not keep roles"
            raise ValueError(
                f"{self.algorithm} is for hidden matrices, but {reason}, and without the module it "
                "cannot tell embeddings and the head from hidden matrices. Pass the module, add "
                "model=, or give each group adamw=True or adamw=False"
            )
        return [
            param for param in params if param in vectors or roles.get(param, "hidden") != "hidden"
        ]

    def _has_adamw_matrices(self) -> bool:
        """Return whether AdamW has a matrix, which shows that roles were known before a copy."""
        groups = (group for group in self.param_groups if group.get("adamw"))
        return any(not _is_vector(param) for group in groups for param in group["params"])

    def _make_adamw_group(self, group: Group, has_adamw_lr: bool) -> Group:
        """Return `group` with AdamW's keys set from the `adamw_*` keys, which become None."""
        values = {**self.defaults, **group}
        adamw_group = group | dict(
            algorithm="adamw", adamw_lr=None, adamw_betas=None, adamw_eps=None
        )
        for key in ("betas", "eps"):
            if group.get(f"adamw_{key}") is not None or key not in group:
                adamw_group[key] = values[f"adamw_{key}"]
        if not has_adamw_lr:
            adamw_group["lr_mult"] = values["lr_mult"] * self._compute_lr_ratio(values)
        return adamw_group

    def _compute_lr_ratio(self, values: Mapping[str, Any]) -> float:
        """Return the factor on `lr` for the weights that use AdamW."""
        if values["adamw_lr"] is None:
            return self.adamw_ratio(values)
        if not values["lr"]:
            raise ValueError(
                f"adamw_lr is stored as a multiple of lr, but lr is {values['lr']}. Pass the peak "
                "lr, and warm it up with a scheduler or in your loop"
            )
        return float(values["adamw_lr"]) / float(values["lr"])


def _find_params_with_matrix_lr(
    groups: Sequence[Group], overrides: Any, model: nn.Module, roles: Mapping[Tensor, Role]
) -> set[Tensor]:
    """Return the parameters whose group or override sets an `lr` for a hidden matrix too."""
    selections = [materialize_group_params(group) for group in groups if "lr" in group]
    select = ParameterSelector(model)
    if isinstance(overrides, Mapping):
        for pattern, values in overrides.items():
            if isinstance(values, Mapping) and "lr" in values:
                selections.append(select(pattern, "overrides"))
    params: set[Tensor] = set()
    for selection in selections:  # Later selections take precedence.
        has_hidden_matrix = any(roles.get(param) == "hidden" for param in selection)
        if has_hidden_matrix:
            params.update(selection)
        else:
            params.difference_update(selection)
    return params


def _parse_adamw_flag(group: Mapping[str, Any]) -> bool | None:
    """Return the group's `adamw` as a bool, or None if it is not set."""
    adamw = group.get("adamw")
    if isinstance(adamw, Tensor) or adamw not in (None, False, True):
        raise TypeError(f"adamw must be True or False, but is {adamw!r}")
    return None if adamw is None else bool(adamw)


def _is_vector(param: object) -> bool:
    return isinstance(param, Tensor) and not nn.parameter.is_lazy(param) and param.ndim < 2
