"""Fine-tune all weights of a language model with TRL's SFTTrainer, in about 4 bytes each."""

import common
import torch
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from schuss.integrations.transformers import optimizer


def main(argv=None):
    parser = common.build_parser(__doc__, steps=40, lr=3e-3, output_directory="runs/sft")
    common.add_model_option(parser)
    parser.add_argument("--resume", help="a checkpoint directory to resume from")
    args = parser.parse_args(argv)
    model_name = args.model or common.save_tiny_llama(args.output_directory)
    dataset = common.load_parity_dataset()

    config = SFTConfig(
        str(args.output_directory),
        learning_rate=args.lr,
        max_steps=args.steps,
        save_steps=0.5,  # Save a checkpoint halfway, and at the end.
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        use_cpu=common.DEVICE == "cpu",
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16),
        args=config,
        train_dataset=dataset["train"],
        eval_dataset=dataset["test"],
    )
    trainer.optimizer_cls_and_kwargs = optimizer("adamw", state_dtype="int4", grad_dtype="int8")

    print(f"loss before: {trainer.evaluate()['eval_loss']:.4f}")
    trainer.train(resume_from_checkpoint=args.resume)
    print(f"loss after: {trainer.evaluate()['eval_loss']:.4f}")
    print(trainer.optimizer.optimizer.report())  # trainer.optimizer is accelerate's wrapper.
    trainer.save_model()


if __name__ == "__main__":
    main()
