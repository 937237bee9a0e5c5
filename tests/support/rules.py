"""Custom rules that cover the whole rule language, and an eager reference for any rule."""

from unittest import mock

import torch

import schuss
from schuss import State, Update
from schuss.rules.declaration import evaluate_state_field


class CustomOptimizer(schuss.Optimizer):
    hyperparameters = {}

    def __init__(self, params, **options):
        hyperparameters = {
            key: options.pop(key, value)
            for key, value in ({"lr": 0.1} | self.hyperparameters).items()
        }
        super().__init__(params, hyperparameters, **options)


class Factored(CustomOptimizer):
    states = {
        "m": State(),
        "rows": State(shape=lambda shape: (*shape[:-1], 1), initial=0.5),
        "columns": State(shape=lambda shape: (*shape[:-2], 1, shape[-1])),
        "peak": State(shape=lambda shape: ()),
    }

    @staticmethod
    def rule(w, g, m, rows, columns, peak, *, lr):
        scale = rows.sqrt()  # the old value, which must outlive the store of the new one
        rows = 0.5 * rows + (g * g).mean(-1, keepdim=True)
        columns = columns.maximum(g.abs().amax(-2, keepdim=True))
        m = 0.5 * m + g
        peak = peak.maximum(g.norm())
        delta = lr * m / scale / (columns + rows.sum(-2, keepdim=True)) * g.norm() / peak
        return Update(delta, m=m, rows=rows, columns=columns, peak=peak)


class Normalised(CustomOptimizer):
    hyperparameters = {"beta": 0.5}
    states = {"energy": State(shared=True, initial=1.0), "steps": State(shared=True, initial=0)}

    @staticmethod
    def rule(w, g, energy, steps, *, lr, beta):
        energy = beta * energy + schuss.total(g * g)
        spread = schuss.total((g / energy.sqrt()).abs())  # Depends on the first total.
        return Update(lr * g / spread * (1 + steps), energy=energy, steps=steps + 1)


def compute_leading_vectors(g, rank):
    return torch.linalg.svd(g, full_matrices=False).U[:, :rank]


class LowRank(CustomOptimizer):
    hyperparameters = {"rank": 2, "every": 2}
    states = {
        "basis": State(
            shape=lambda shape, rank: (shape[0], rank) if len(shape) == 2 else None,
            initial=lambda shape: torch.eye(*shape),
        ),
        "m": State(shape=lambda shape, rank: (rank, shape[1]) if len(shape) == 2 else shape),
    }

    @staticmethod
    def rule(w, g, basis, m, *, step, lr, rank, every):
        if basis is None:
            return Update(lr * (m + g), m=m + g)
        basis = schuss.call(compute_leading_vectors, g, rank, like=basis, when=step % every == 0)
        m = 0.5 * m + basis.T @ g
        return Update(lr * basis @ m, basis=basis, m=m)


class EagerRuleOptimizer:
    """Steps an optimizer's weights by calling its rule eagerly, without the compiler."""

    def __init__(self, optimizer):
        self.param_groups = optimizer.param_groups
        self.rule = optimizer.declaration
        self.state = {}
        self.shared = {key: optimizer.defaults[key] for key in self.rule.shared}

    def get_rule_arguments(self, param, group):
        if param not in self.state:
            self.state[param] = {"step": 0}
            for key, state in self.rule.states.items():
                shape = evaluate_state_field(state.shape or param.shape, tuple(param.shape), group)
                initial_value = shape is not None and torch.as_tensor(
                    evaluate_state_field(state.initial, shape, group)
                )
                self.state[param][key] = (
                    None if shape is None else initial_value.to(param).expand(shape)
                )
        arguments = group | self.shared | self.state[param]
        arguments["step"] += 1
        scalar_names = {
            k for k in self.rule.parameter_names if type(arguments[k]) in (int, float)
        } - self.rule.static_names
        arguments |= {
            key: torch.tensor(arguments[key], dtype=torch.float64) for key in scalar_names
        }
        return {key: arguments[key] for key in self.rule.parameter_names}

    @torch.no_grad()
    def step(self):
        pairs = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        totals = []
        while True:  # Each iteration computes one more `schuss.total`.
            terms = []
            updates = []
            for param, group in pairs:
                local_sums = []

                def compute_total(x, local_sums=local_sums):
                    local_sums.append(x.sum())
                    return (
                        totals[len(local_sums) - 1]
                        if len(local_sums) <= len(totals)
                        else local_sums[-1]
                    )

                with mock.patch("schuss.total", compute_total):
                    updates.append(
                        self.rule.function(
                            param, param.grad, **self.get_rule_arguments(param, group)
                        )
                    )
                terms += local_sums[len(totals) :][:1]
            if not terms:
                break
            totals.append(sum(terms))
        for (param, _), update in zip(pairs, updates, strict=True):
            new_state = {k: v.clone() for k, v in update.state.items() if v is not None}
            self.shared |= {key: new_state.pop(key).item() for key in self.shared}
            self.state[param] |= new_state | {"step": self.state[param]["step"] + 1}
            param.copy_(param * (1 - (0 if update.decay is None else update.decay)) - update.delta)
