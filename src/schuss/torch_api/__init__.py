"""The shell that makes a rule a `torch.optim.Optimizer`: groups, checkpoints and hooks."""
