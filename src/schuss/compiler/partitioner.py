"""Partitions a traced graph into as few kernels as its reductions and extern calls allow.

A later kernel recomputes its inputs from the weights, gradients and state, because arithmetic is
cheaper than a temporary buffer. A value with fewer axes than its users is computed once, by a
separate kernel, and stored. Only operands and results of extern calls need full-size temporaries.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from torch.fx.node import map_aggregate

from schuss.compiler.axis_mapping import fold_axes
from schuss.compiler.graph import Effects, Graph
from schuss.compiler.precision import relax_precision
from schuss.compiler.program import (
    AXES,
    ELEMENT,
    REDUCTIONS,
    Axes,
    Buffer,
    ExternCall,
    GlobalReduction,
    KernelSpec,
    Node,
    Operand,
    Program,
    Reduction,
    Stage,
    find_reachable_nodes,
)
from schuss.compiler.tracing import TensorProxy

_BARRIER_OPS = (*REDUCTIONS, "spill")
"""The operations whose result is available only after their kernel has finished.

A `spill` writes its operand to memory, where an extern call can read it.
"""


def partition_graph(graph: Graph, device_scalars: tuple[str, ...] = ()) -> Program:
    """Partition `graph` into a program, whose list of device scalars starts with those given."""
    partitioner = _Partitioner(graph, graph.effects, device_scalars)
    return partitioner.build_program(graph.totals, graph.branches, graph.idle_branches)


def partition_scalar_graph(
    graph: Graph, device_scalars: Mapping[str, int], predicate: int | None = None
) -> Program:
    """Build a program that updates `device_scalars`, with the global reductions as its inputs."""
    effects = Effects(stores=device_scalars, predicate=predicate)
    partitioner = _Partitioner(graph, effects, tuple(device_scalars))
    for index in graph.totals:
        partitioner.materialize_node(index)
    return partitioner.build_program([], [], [])


class _Partitioner:
    """Builds one program. Unless stated otherwise, an index refers to a node of the graph."""

    def __init__(self, graph: Graph, effects: Effects, device_scalars: tuple[str, ...]) -> None:
        self._graph = graph
        self._nodes = relax_precision(graph)
        self._dim_groups = graph.axis_mapping.get_dim_groups()
        self._set_outputs(effects)
        self._materialized: dict[int, Node] = {}  # The leaf that reads each value in memory.
        self._kernels: list[KernelSpec] = []
        self._buffers: dict[str, Buffer] = {}
        self._scratch_names: list[str] = []
        # These two are ordered sets.
        self._device_scalars = dict.fromkeys(device_scalars)
        self._host_scalars: dict[str, None] = {}

    def _set_outputs(self, effects: Effects) -> None:
        """Make `effects` the outputs that the next kernels must produce."""
        self._pending_stores = dict(effects.stores)
        self._side_stores = effects.side_stores
        self._predicates = [] if effects.predicate is None else [effects.predicate]
        self._measures = effects.measures

    def build_program(
        self, totals: Sequence[int], branches: Sequence[Effects], idle_branches: Sequence[Effects]
    ) -> Program:
        """Schedule the global reductions `totals`, then the main outputs, and then each branch."""
        phase_by_total = self._assign_phases(totals)
        phases = []
        for phase in sorted(set(phase_by_total.values())):
            phase_totals = [total for total in totals if phase_by_total[total] == phase]
            phases.append(self._schedule_phase(phase_totals))
        *earlier_stages, last_stage = self._schedule_phase([])
        side_stores = {name: self._nodes[index].name for name, index in self._side_stores.items()}
        for branch in branches:
            self._schedule_branch(branch)
        idle_start = len(self._kernels)
        last_stage = replace(
            last_stage, kernel_indices=range(last_stage.kernel_indices.start, idle_start)
        )
        phases.append((*earlier_stages, last_stage))
        for branch in idle_branches:
            self._schedule_branch(branch)
        global_reductions = tuple(
            GlobalReduction(
                name=self._nodes[total].name,
                kind=self._nodes[total].op,
                phase=phase_by_total[total],
                reduced_axes=self._get_reduced_axes(total),
            )
            for total in totals
        )
        return Program(
            kernels=tuple(self._kernels),
            phases=tuple(phases),
            totals=global_reductions,
            buffers=self._buffers,
            scratch=tuple(self._scratch_names),
            host_scalars=tuple(self._host_scalars),
            device_scalars=tuple(self._device_scalars),
            side_stores=side_stores,
            no_grad_kernel_indices=range(idle_start, len(self._kernels)),
        )

    def _assign_phases(self, totals: Sequence[int]) -> dict[int, int]:
        """Return the phase of each total: the longest chain of other totals that it depends on."""
        depths: list[int] = []
        for index, node in enumerate(self._nodes):
            input_depth = max((depths[arg] for arg in node.args), default=0)
            depths.append(input_depth + (index in totals))
        return {total: depths[total] - 1 for total in totals}

    def _schedule_branch(self, effects: Effects) -> None:
        """Add the kernels of a branch, which reuse only the named reductions of earlier kernels."""
        self._materialized = {
            index: leaf
            for index, leaf in self._materialized.items()
            if self._nodes[index].op in REDUCTIONS and self._nodes[index].name
        }
        self._set_outputs(effects)
        self._schedule_phase([])

    def _schedule_phase(self, totals: Sequence[int]) -> tuple[Stage, ...]:
        """Add the stages that compute `totals`, or the current outputs if there are no totals."""
        roots = list(totals) or [
            *self._pending_stores.values(),
            *self._side_stores.values(),
            *self._predicates,
            *self._measures,
        ]
        levels = self._compute_levels(roots)
        # No stage of this phase reads a total or a measure that is a root, so none is added for it.
        final_reductions = {*totals, *self._measures}
        last_level = max((levels[root] - (root in final_reductions) for root in roots), default=0)

        def find_pending_nodes(level: int, ops: Sequence[str]) -> list[int]:
            return [
                index
                for index, node_level in levels.items()
                if node_level == level
                and self._nodes[index].op in ops
                and index not in self._materialized
            ]

        stages = []
        for level in range(last_level + 1):
            first_kernel = len(self._kernels)
            calls = tuple(self._lower_call(index) for index in find_pending_nodes(level, ["call"]))
            is_final = level == last_level and not totals
            # Only a batched call neither raises nor reads the old value of a stored tensor.
            has_unbatched_calls = not all(call.stacked for call in self._graph.calls.values())
            may_store_early = not (totals or has_unbatched_calls) and all(
                levels[predicate] <= level for predicate in self._predicates
            )
            barriers = find_pending_nodes(level + 1, _BARRIER_OPS)
            self._schedule_stage(barriers, may_store=is_final or may_store_early, is_final=is_final)
            stages.append(
                Stage(calls=calls, kernel_indices=range(first_kernel, len(self._kernels)))
            )
        return tuple(stages)

    def _compute_levels(self, roots: Sequence[int]) -> dict[int, int]:
        """Return the first stage that can use each node on which `roots` depend."""
        levels: dict[int, int] = {}
        for index in sorted(find_reachable_nodes(self._nodes, roots, self._materialized)):
            if index in self._materialized:
                levels[index] = 0
                continue
            node = self._nodes[index]
            input_level = max((levels[arg] for arg in node.args), default=0)
            levels[index] = input_level + (node.op in _BARRIER_OPS)
        return levels

    def _get_source(self, index: int) -> int:
        """Return the node that a kernel evaluates: a pending barrier's operand, or else `index`."""
        node = self._nodes[index]
        is_pending_barrier = node.op in _BARRIER_OPS and index not in self._materialized
        return node.args[0] if is_pending_barrier else index

    def _get_domain(self, index: int) -> Axes:
        """Return the axes over which the kernel that produces a node iterates."""
        return self._graph.axis_mapping.get_iteration_domain(
            self._nodes[self._get_source(index)].axes
        )

    def _schedule_stage(self, barriers: Sequence[int], *, may_store: bool, is_final: bool) -> None:
        """Add the kernels that produce `barriers`, starting with the smallest iteration domain.

        Args:
            barriers: The reductions and spills that the next stage reads.
            may_store: Whether a kernel may also store the pending outputs that it computes anyway.
            is_final: Whether all pending outputs must be stored in this stage.
        """
        outputs: dict[Axes, list[int]] = defaultdict(list)
        stores: dict[Axes, dict[str, int]] = defaultdict(dict)
        for index in barriers:
            outputs[self._get_domain(index)].append(index)
        if may_store:
            for name, index in self._pending_stores.items():
                stores[self._get_domain(index)][name] = index

        # Visit the largest domain first, because it adds outputs to the smaller ones.
        computed: dict[Axes, set[int]] = {}
        while remaining := {*outputs, *(stores if is_final else ())} - computed.keys():
            domain = max(remaining)
            roots = [self._get_source(index) for index in outputs[domain]]
            if is_final:
                roots += stores[domain].values()
            computed[domain] = self._collect_kernel_nodes(roots, domain, outputs)

        for domain in sorted(computed):
            ready_stores = {
                name: index for name, index in stores[domain].items() if index in computed[domain]
            }
            safe_stores = self._filter_safe_stores(ready_stores, outputs[domain])
            self._emit_kernel(domain, outputs[domain], safe_stores)
        if is_final:
            # These stores were deferred because a kernel above still read their old values.
            for domain in sorted(stores, reverse=True):
                deferred_stores = {
                    name: index
                    for name, index in stores[domain].items()
                    if name in self._pending_stores
                }
                self._emit_kernel(domain, [], deferred_stores)

    def _collect_kernel_nodes(
        self, roots: list[int], domain: Axes, outputs: dict[Axes, list[int]]
    ) -> set[int]:
        """Return the nodes that a kernel needs, and hoist floats with fewer axes into `outputs`."""
        needed = set(roots)
        for index in reversed(range(len(self._nodes))):
            if index not in needed or index in self._materialized:
                continue
            node = self._nodes[index]
            node_domain = self._get_domain(index)
            is_hoistable = node.args and node.dtype.is_floating_point and node.op != "cast"
            if not is_hoistable or node_domain == domain:
                needed.update(node.args)
            elif index not in outputs[node_domain]:
                outputs[node_domain].append(index)
        return needed

    def _filter_safe_stores(self, stores: dict[str, int], outputs: list[int]) -> dict[str, int]:
        """Return those of `stores` whose old values no later kernel loads."""
        while True:
            later_roots = [
                index for name, index in self._pending_stores.items() if name not in stores
            ]
            available = {*self._materialized, *outputs, *stores.values()}
            later_nodes = [
                self._nodes[i] for i in find_reachable_nodes(self._nodes, later_roots, available)
            ]
            loaded_names = {node.name for node in later_nodes if node.op == "load"}
            if loaded_names.isdisjoint(stores):
                return stores
            stores = {name: index for name, index in stores.items() if name not in loaded_names}

    def _emit_kernel(self, domain: Axes, outputs: list[int], stores: dict[str, int]) -> None:
        """Append a kernel over `domain` that materializes `outputs` and performs `stores`."""
        outputs = [index for index in outputs if index not in stores.values()]
        if not outputs and not stores:
            return
        sources = {index: self._get_source(index) for index in outputs}
        has_only_measures = all(index in self._measures for index in outputs)
        is_predicated = stores or (has_only_measures and not self._pending_stores)
        predicates = self._predicates if is_predicated else []
        roots = [*sources.values(), *stores.values(), *predicates]
        if domain:
            order = sorted(find_reachable_nodes(self._nodes, roots, self._materialized))
        else:
            order = self._sort_depth_first(roots)
        local_indices = {index: local_index for local_index, index in enumerate(order)}
        body = [
            self._declare_node(self._materialized.get(index, self._nodes[index])) for index in order
        ]
        output_leaves = {index: self.materialize_node(index) for index in outputs}
        used_axes = [node.axes for node in (*body, *output_leaves.values())]
        axis_groups, patch = self._merge_axes(domain, used_axes)

        reductions = []
        local_stores = {}
        for index, leaf in output_leaves.items():
            local_source = local_indices[sources[index]]
            if domain and self._nodes[index].op in REDUCTIONS:
                reduction = Reduction(
                    name=leaf.name,
                    kind=self._nodes[index].op,
                    node=local_source,
                    axes=fold_axes(leaf.axes, axis_groups),
                    reduced_axes=self._get_reduced_axes(index),
                )
                reductions.append(reduction)
            else:
                local_stores[leaf.name] = local_source
        for name, index in stores.items():
            del self._pending_stores[name]
            self.materialize_node(index, name)
            local_stores[name] = local_indices[index]

        local_nodes = tuple(
            replace(
                node,
                args=tuple(local_indices[arg] for arg in node.args),
                axes=fold_axes(node.axes, axis_groups),
            )
            for node in body
        )
        kernel = KernelSpec(
            axis_groups=axis_groups,
            nodes=local_nodes,
            stores=local_stores,
            reductions=tuple(reductions),
            predicate=local_indices[predicates[0]] if predicates else None,
            patch=patch,
        )
        self._kernels.append(kernel)

    def _sort_depth_first(self, roots: list[int]) -> list[int]:
        """Return `roots` and their inputs in post-order, which other traced code cannot affect."""
        visited: dict[int, None] = {}
        stack = roots[::-1]
        while stack:
            args = () if stack[-1] in self._materialized else self._nodes[stack[-1]].args
            if unvisited := [arg for arg in args if arg not in visited]:
                stack.append(unvisited[0])
            else:
                visited[stack.pop()] = None
        return list(visited)

    def _merge_axes(
        self, domain: Axes, used_axes: list[Axes]
    ) -> tuple[tuple[Axes, ...], tuple[int, int] | None]:
        """Return a kernel's axis groups and patch, merging adjacent axes that no node separates."""
        iterated_axes = [axis for axis in AXES if axis & fold_axes(domain, self._dim_groups)]
        groups = groupby(iterated_axes, lambda axis: [bool(axes & axis) for axes in used_axes])
        merged_axes = [sum(group) for _, group in groups]
        if self._graph.axis_mapping.patch and len(merged_axes) > 1:
            return AXES, self._graph.axis_mapping.patch
        padding = [0] * (len(AXES) - len(merged_axes))
        return (*padding, *merged_axes), None

    def _get_reduced_axes(self, index: int) -> Axes:
        """Return which of the tensor's three axes a reduction removes."""
        node = self._nodes[index]
        input_axes = fold_axes(self._nodes[node.args[0]].axes, self._dim_groups)
        return input_axes & ~fold_axes(node.axes, self._dim_groups)

    def materialize_node(self, index: int, store_name: str = "") -> Node:
        """Make later kernels load a node from `store_name` or a temporary, and return the leaf."""
        node = self._nodes[index]
        name = store_name or node.name or f"{node.op}.{index}"
        is_temporary = not store_name
        has_axes = fold_axes(node.axes, self._dim_groups) != 0
        is_scalar = name in self._device_scalars or (is_temporary and not has_axes)
        op = "device_scalar" if is_scalar else "load"
        self._materialized[index] = replace(node, op=op, args=(), name=name)
        leaf = self._declare_node(self._materialized[index])
        if is_temporary and not is_scalar and leaf.axes != ELEMENT:
            self._scratch_names.append(name)
        return leaf

    def _declare_node(self, node: Node) -> Node:
        """Fold `node` to the tensor's three axes, and declare the memory that it reads."""
        node = replace(node, axes=fold_axes(node.axes, self._dim_groups))
        if node.op == "load":
            self._buffers.setdefault(node.name, Buffer.from_load(node))
        elif node.op == "device_scalar":
            self._device_scalars[node.name] = None
        elif node.op == "host_scalar":
            self._host_scalars[node.name] = None
        return node

    def _lower_call(self, index: int) -> ExternCall:
        """Return a node's extern call, with each proxy replaced by a reference to its memory."""
        call = self._graph.calls[index]
        call_node = self._nodes[index]
        operand_indices = iter(call_node.args)
        operand_names = set()

        def lower_argument(argument: Any) -> Any:
            if not isinstance(argument, TensorProxy):
                return argument
            operand_index = next(operand_indices)
            node = self._nodes[operand_index]
            if node.op != "call":
                node = self._materialized.get(operand_index, node)
            leaf = self._declare_node(node)
            operand_names.add(leaf.name)
            return Operand(leaf=leaf, dtype=argument.dtype, has_dims=bool(argument.axes))

        args, kwargs = map_aggregate((call.args, dict(call.kwargs)), lower_argument)
        self._materialized[index] = replace(call_node, op="load", args=())
        return replace(
            call,
            args=args,
            kwargs=kwargs,
            name=call_node.name,
            operand_names=frozenset(operand_names),
        )
