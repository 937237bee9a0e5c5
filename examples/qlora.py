"""Train LoRA adapters on a frozen 4-bit model (QLoRA), with bitsandbytes, PEFT and TRL."""

import common
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from schuss.integrations.transformers import optimizer


def load_quantized_model(model_name):
    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    return AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.bfloat16, quantization_config=quantization
    )


def main(argv=None):
    parser = common.build_parser(__doc__, steps=30, lr=3e-3, output_directory="runs/qlora")
    common.add_model_option(parser)
    args = parser.parse_args(argv)
    model_name = args.model or common.save_tiny_llama(args.output_directory)
    dataset = common.load_parity_dataset()

    config = SFTConfig(
        str(args.output_directory),
        learning_rate=args.lr,
        max_steps=args.steps,
        per_device_train_batch_size=8,
        use_cpu=common.DEVICE == "cpu",
    )
    trainer = SFTTrainer(
        load_quantized_model(model_name),
        args=config,
        train_dataset=dataset["train"],
        eval_dataset=dataset["test"],
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    # The override is LoRA+, which gives the B matrices a higher learning rate.
    trainer.optimizer_cls_and_kwargs = optimizer("adamw", overrides={"*lora_B*": {"lr_mult": 4}})

    trainer.train()
    print(f"loss after: {trainer.evaluate()['eval_loss']:.4f}")
    print(trainer.optimizer.optimizer.report())  # trainer.optimizer is accelerate's wrapper.
    trainer.save_model()  # Saves only the adapters.


if __name__ == "__main__":
    main()
