"""Fine-tune a model with the optimizer's state and the gradients in host memory.

Without a GPU, the weights are in host memory too, and the two offloading options have no effect.
"""

import common
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import schuss

ACCUMULATION_STEPS = 2


def build_optimizer(model, lr):
    return schuss.AdamW(
        model,
        lr=lr,
        max_grad_norm=1.0,
        state_dtype="int4",
        grad_dtype="int8",
        state_device="cpu",
        grad_device="cpu",
    )


def main(argv=None):
    parser = common.build_parser(__doc__, steps=30, lr=5e-3, output_directory="runs/offload")
    common.add_model_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="only print the memory report")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    model_name = args.model or common.save_tiny_llama(args.output_directory)

    # A model on the meta device takes no memory, and report() counts that device as a GPU.
    config = AutoConfig.from_pretrained(model_name)
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    print(build_optimizer(meta_model, args.lr).report())
    if args.dry_run:
        return

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    train_sequences, validation_sequences = common.load_token_sequences(tokenizer)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    model.to(common.DEVICE).train()
    model.activation_checkpointing_enable()
    optimizer = build_optimizer(model, args.lr)
    schedule = schuss.schedules.cosine(args.steps, warmup_steps=args.steps // 10)
    scheduler = schuss.Scheduler(optimizer, schedule)

    print(f"loss before: {common.compute_validation_loss(model, validation_sequences):.4f}")
    for _ in range(args.steps):
        for _ in range(ACCUMULATION_STEPS):
            tokens = common.sample_batch(train_sequences, 2)
            loss = model(tokens, labels=tokens, use_cache=False).loss
            (loss / ACCUMULATION_STEPS).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    print(f"loss after: {common.compute_validation_loss(model, validation_sequences):.4f}")

    model.save_pretrained(args.output_directory)
    tokenizer.save_pretrained(args.output_directory)


if __name__ == "__main__":
    main()
