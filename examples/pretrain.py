"""Pre-train a Llama with Muon and µP, from its initialization to its export."""

import common
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import schuss

BASE_WIDTH = 64  # The width of the proxy model, on which the hyperparameters are tuned.
BASE_STD = 0.02  # The standard deviation of the proxy model's initial weights.


def build_model(width, tie_embeddings):
    """Return a Llama that is initialized as µP requires."""
    width_ratio = width / BASE_WIDTH
    config = LlamaConfig(
        **common.get_transformer_sizes(width),
        initializer_range=BASE_STD / width_ratio**0.5,
        tie_word_embeddings=tie_embeddings,
    )
    model = LlamaForCausalLM(config)
    nn.init.normal_(model.get_input_embeddings().weight, std=BASE_STD)
    if tie_embeddings:
        model.lm_head.register_forward_hook(lambda module, args, logits: logits / width_ratio)
    else:
        nn.init.zeros_(model.lm_head.weight)
    return model


def export_model(model, directory):
    """Save `model` so that `from_pretrained` gives the same logits without a forward hook."""
    if model.config.tie_word_embeddings:
        # Untie the head, and fold the hook's division into its weight.
        width_ratio = model.config.hidden_size / BASE_WIDTH
        head = nn.Linear(model.config.hidden_size, model.config.vocab_size, bias=False)
        head.weight = nn.Parameter(model.lm_head.weight.detach() / width_ratio)
        model.lm_head = head
        model.config.tie_word_embeddings = False
    model.save_pretrained(directory)


def main(argv=None):
    parser = common.build_parser(__doc__, steps=60, lr=0.04, output_directory="runs/pretrain")
    parser.add_argument("--adamw-lr", type=float, default=0.032, help="for the other weights")
    parser.add_argument("--width", type=int, default=128, help="a multiple of 32")
    parser.add_argument("--tie-embeddings", action="store_true", help="tie the output head")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    tokenizer = common.build_tokenizer()
    train_sequences, validation_sequences = common.load_token_sequences(tokenizer)

    model = build_model(args.width, args.tie_embeddings).to(common.DEVICE)
    optimizer = schuss.Muon(
        model,
        lr=args.lr,
        adamw_lr=args.adamw_lr,
        momentum=0.9,
        adamw_betas=(0.9, 0.99),
        ns_coefficients="polar_express",
        no_decay=["role:embedding", "role:head"],
        max_grad_norm=1.0,
        base_width=BASE_WIDTH,
    )
    print(optimizer.report())
    schedule = schuss.schedules.linear(args.steps, warmup_steps=args.steps // 10)
    scheduler = schuss.Scheduler(optimizer, schedule)

    print(f"loss before: {common.compute_validation_loss(model, validation_sequences):.4f}")
    for _ in range(args.steps):
        tokens = common.sample_batch(train_sequences, 8)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    print(f"loss after: {common.compute_validation_loss(model, validation_sequences):.4f}")

    export_model(model, args.output_directory)
    tokenizer.save_pretrained(args.output_directory)


if __name__ == "__main__":
    main()
