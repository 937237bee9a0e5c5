"""Uses fused multiply-add, approximate division and square root before stochastic rounding.

The choice is made for the whole graph, so every kernel that computes a value gets the same bits.
"""

from collections import Counter
from dataclasses import replace

import torch

from schuss.compiler.graph import Graph
from schuss.compiler.program import Node, find_reachable_nodes


def relax_precision(graph: Graph) -> list[Node]:
    """Return the nodes of `graph`, relaxing those that feed only stochastically rounded results.

    Every node keeps its index.
    """
    nodes = list(graph.nodes)
    rounded_inputs = find_reachable_nodes(nodes, graph.low_precision_outputs)
    exact_inputs = find_reachable_nodes(nodes, [*graph.full_precision_outputs, *graph.totals])
    use_counts = Counter(arg for index in rounded_inputs for arg in nodes[index].args)
    # Fusing a product with two uses would turn a * b - a * b into its rounding error.
    fusible_products = {
        index for index in rounded_inputs if nodes[index].op == "mul" and use_counts[index] == 1
    }
    for index in rounded_inputs - exact_inputs:
        if nodes[index].dtype == torch.float32:
            nodes[index] = _relax_node(nodes[index], graph.nodes, fusible_products)
    return nodes


def _relax_node(node: Node, nodes: list[Node], fusible_products: set[int]) -> Node:
    """Return the approximate or fused form of `node`, or `node` if there is none."""
    if node.op in ("div", "sqrt"):
        return replace(node, op=f"rough_{node.op}")
    operand_orders = {"add": [node.args, node.args[::-1]], "sub": [node.args]}.get(node.op, [])
    for product, addend in operand_orders:
        if product in fusible_products and nodes[product].axes == node.axes:
            return replace(node, op=f"mul_{node.op}", args=(*nodes[product].args, addend))
    return node
