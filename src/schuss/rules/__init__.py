"""Rule declarations, hyperparameter parsing, and the functions that rules call besides torch's."""
