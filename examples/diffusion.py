"""Train a diffusion model on digits under accelerate, and export the EMA of its weights."""

import common
import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from torch.nn.functional import mse_loss

import schuss

BATCH_SIZE = 16  # Per process.


def build_unet():
    return UNet2DModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    )


def compute_loss(unet, noise_scheduler, images, generator):
    """Return the error of the predicted noise, with noise and timesteps from `generator`."""
    noise = torch.randn(images.shape, generator=generator).to(images.device)
    timesteps = torch.randint(len(noise_scheduler), (len(images),), generator=generator)
    timesteps = timesteps.to(images.device)
    noisy_images = noise_scheduler.add_noise(images, noise, timesteps)
    return mse_loss(unet(noisy_images, timesteps).sample, noise)


def main(argv=None):
    parser = common.build_parser(__doc__, steps=60, lr=3e-3, output_directory="runs/diffusion")
    parser.add_argument("--ema-decay", type=float, default=0.999, help="the EMA's final decay")
    parser.add_argument("--save-every", type=int, default=30, help="steps between checkpoints")
    parser.add_argument("--resume", help="a checkpoint directory to resume from")
    args = parser.parse_args(argv)
    accelerator = Accelerator()
    torch.manual_seed(0)
    images = common.load_digits()[0].to(accelerator.device)
    validation_images, train_images = images[:64], images[64:]
    noise_scheduler = DDPMScheduler()

    unet = build_unet()
    optimizer = schuss.AdamW(unet, lr=args.lr, max_grad_norm=1.0, ema_decay=args.ema_decay)
    unet, optimizer = accelerator.prepare(unet, optimizer)
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.constant(warmup_steps=10))
    accelerator.register_for_checkpointing(scheduler)
    if args.resume:
        accelerator.load_state(args.resume)

    for step in range(scheduler.last_epoch + 1, args.steps + 1):
        # The batch depends only on the step and the process, so that a resumed run is exact.
        seed = step * accelerator.num_processes + accelerator.process_index
        generator = torch.Generator().manual_seed(seed)
        batch = train_images[torch.randint(len(train_images), (BATCH_SIZE,), generator=generator)]
        accelerator.backward(compute_loss(unet, noise_scheduler, batch, generator))
        optimizer.step()  # Also updates the EMA.
        scheduler.step()
        optimizer.zero_grad()
        if step % args.save_every == 0:
            accelerator.save_state(args.output_directory / f"step-{step}")

    optimizer.eval()  # The model now holds the EMA. optimizer.train() would switch back.
    unet = accelerator.unwrap_model(unet).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        loss = compute_loss(unet, noise_scheduler, validation_images, generator)
    accelerator.print(f"loss after: {loss:.4f}")
    if accelerator.is_main_process:
        DDPMPipeline(unet, noise_scheduler).save_pretrained(args.output_directory)
    accelerator.end_training()


if __name__ == "__main__":
    main()
