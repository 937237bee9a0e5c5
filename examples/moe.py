"""Pre-train a mixture of experts, with Muon for the experts and AdamW for the routers."""

import common
import torch
from transformers import MixtralConfig, MixtralForCausalLM

import schuss


def main(argv=None):
    parser = common.build_parser(__doc__, steps=60, lr=0.02, output_directory="runs/moe")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    tokenizer = common.build_tokenizer()
    train_sequences, validation_sequences = common.load_token_sequences(tokenizer)

    config = MixtralConfig(
        **common.get_transformer_sizes(64),
        num_local_experts=4,
        num_experts_per_tok=2,
        router_aux_loss_coef=0.01,
    )
    model = MixtralForCausalLM(config).to(common.DEVICE)
    optimizer = schuss.Muon(
        model,
        lr=args.lr,
        adamw_lr=args.lr / 2,
        momentum=0.9,
        split="auto",  # Orthogonalize the two halves of each expert's gate_up_proj separately.
        overrides={"*.mlp.gate.weight": {"adamw": True, "weight_decay": 0.0}},  # the routers
        no_decay=["role:embedding", "role:head"],
        max_grad_norm=1.0,
    )
    print(optimizer.report())
    schedule = schuss.schedules.linear(args.steps, warmup_steps=args.steps // 10)
    scheduler = schuss.Scheduler(optimizer, schedule)

    print(f"loss before: {common.compute_validation_loss(model, validation_sequences):.4f}")
    for _ in range(args.steps):
        tokens = common.sample_batch(train_sequences, 8)
        # output_router_logits=True adds the load-balancing loss.
        model(tokens, labels=tokens, output_router_logits=True).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    print(f"loss after: {common.compute_validation_loss(model, validation_sequences):.4f}")

    model.save_pretrained(args.output_directory)
    tokenizer.save_pretrained(args.output_directory)


if __name__ == "__main__":
    main()
