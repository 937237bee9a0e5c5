"""Train a language model on preference pairs with TRL's DPOTrainer, in bfloat16."""

import common
import torch
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

from schuss.integrations.transformers import optimizer


def main(argv=None):
    parser = common.build_parser(__doc__, steps=30, lr=1e-3, output_directory="runs/dpo")
    common.add_model_option(parser)
    args = parser.parse_args(argv)
    model_name = args.model or common.save_tiny_llama(args.output_directory)
    dataset = common.load_parity_dataset(preferences=True)

    config = DPOConfig(
        str(args.output_directory),
        learning_rate=args.lr,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        use_cpu=common.DEVICE == "cpu",
    )
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16),
        ref_model=AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16),
        args=config,
        train_dataset=dataset["train"],
        eval_dataset=dataset["test"],
    )
    # Stochastic rounding keeps DPO's small updates, which bfloat16 would otherwise round to zero.
    trainer.optimizer_cls_and_kwargs = optimizer("adamw", state_dtype="int8", grad_dtype="int8")

    print(f"loss before: {trainer.evaluate()['eval_loss']:.4f}")
    trainer.train()
    metrics = trainer.evaluate()
    print(f"loss after: {metrics['eval_loss']:.4f}")
    print(f"preference accuracy: {metrics['eval_rewards/accuracies']:.2f}")
    trainer.save_model()


if __name__ == "__main__":
    main()
