"""Select parameters by glob pattern or by role."""

import re
from difflib import get_close_matches
from fnmatch import fnmatchcase, translate
from functools import cached_property

from torch import Tensor, nn

from schuss._values import format_suggestion
from schuss.groups.names import clean_name, get_parameter_names
from schuss.groups.roles import ROLES, Role, infer_roles

_ROLE_PREFIX = "role:"
_MAX_PATTERN_LENGTH = 1000  # fnmatch takes quadratic time on unclosed brackets.


def compile_pattern(pattern: str, option: str) -> re.Pattern[str]:
    """Compile a glob pattern. `option` names its source in the error for an overlong pattern."""
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise ValueError(
            f"the {option} pattern that starts with {pattern[:20]!r} has {len(pattern)} "
            f"characters, but the limit is {_MAX_PATTERN_LENGTH}. Pass several shorter patterns"
        )
    return re.compile(translate(pattern))


class ParameterSelector:
    """Selects a model's parameters by a glob pattern, or by a role such as "role:head"."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = get_parameter_names(model)

    def __call__(self, pattern: object, option: str) -> list[nn.Parameter]:
        """Return the matching parameters. A glob without a match raises, naming `option`."""
        if not isinstance(pattern, str):
            raise TypeError(f"{option} takes glob patterns such as 'head.*', not {pattern!r}")
        if pattern.startswith(_ROLE_PREFIX):
            return self._select_by_role(pattern.removeprefix(_ROLE_PREFIX), option)
        regex = compile_pattern(pattern, option)
        params = [param for param, names in self._names.items() if any(map(regex.match, names))]
        if not params:
            all_names = [name for names in self._names.values() for name in names]
            hint = _suggest_pattern(pattern, all_names)
            raise ValueError(f"the {option} pattern {pattern!r} matches no parameter. {hint}")
        return params

    def _select_by_role(self, role: str, option: str) -> list[nn.Parameter]:
        if role not in ROLES:
            raise ValueError(
                f"{option} names the role {role!r}, which is not one of {', '.join(ROLES)}"
                f"{format_suggestion(role, ROLES)}"
            )
        return [param for param in self._names if self._roles[param] == role]

    @cached_property
    def _roles(self) -> dict[Tensor, Role]:
        return infer_roles(self._model)


def _suggest_pattern(pattern: str, names: list[str]) -> str:
    """Return a sentence with a corrected pattern, or else with the names closest to `pattern`."""
    stripped = clean_name(pattern)
    for candidate in (stripped, f"{stripped}.*", f"*.{stripped}", f"*{stripped}*"):
        if any(fnmatchcase(name, candidate) for name in names):
            return (
                "A pattern must match the full name, without wrapper prefixes: "
                f"did you mean {candidate!r}?"
            )
    closest_names = get_close_matches(pattern, names, n=3, cutoff=0.0)
    return f"The nearest names are {', '.join(map(repr, closest_names))}."
