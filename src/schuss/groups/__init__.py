"""Build parameter groups from a model's structure: weight decay, layers and overrides."""

from schuss.groups.analysis_cache import enable_analysis_cache
from schuss.groups.fused import (
    find_conv1d_params,
    find_fused_projections,
    find_transposed_weights,
    find_unsplittable_projections,
)
from schuss.groups.names import clean_name
from schuss.groups.notes import list_matrix_notes
from schuss.groups.patterns import ParameterSelector
from schuss.groups.roles import ROLES, Role, find_depthwise_filters, find_routers, infer_roles
from schuss.groups.scaled_group import ScaledGroup
from schuss.groups.split import (
    GroupOptions,
    ModuleGroup,
    find_layer_ids,
    param_groups,
    split_module,
)
from schuss.groups.user_groups import (
    ModuleGroupIndex,
    materialize_group_params,
    normalize_param_groups,
    resolve_model,
    split_group_by_options,
)
from schuss.groups.widths import WidthAnalysis, WidthMultipliers, infer_widths

__all__ = [
    "ROLES",
    "GroupOptions",
    "ModuleGroup",
    "ModuleGroupIndex",
    "ParameterSelector",
    "Role",
    "ScaledGroup",
    "WidthAnalysis",
    "WidthMultipliers",
    "clean_name",
    "enable_analysis_cache",
    "find_conv1d_params",
    "find_depthwise_filters",
    "find_fused_projections",
    "find_layer_ids",
    "find_routers",
    "find_transposed_weights",
    "find_unsplittable_projections",
    "infer_roles",
    "infer_widths",
    "list_matrix_notes",
    "materialize_group_params",
    "normalize_param_groups",
    "param_groups",
    "resolve_model",
    "split_group_by_options",
    "split_module",
]
