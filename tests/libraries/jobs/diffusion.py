"""A small Stable Diffusion pipeline, whole on the device and with each kind of offloading."""

import sys

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

device = sys.argv[1]


def new_pipeline():
    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(4, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    vae = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    return StableDiffusionPipeline(
        vae, None, None, unet, scheduler, None, None, requires_safety_checker=False
    )


def paint(place):
    place(pipeline := new_pipeline())
    seen = set()
    pipeline.unet.conv_out.register_forward_hook(lambda module, inputs, output: seen.add(output.device.type))
    generator = torch.Generator().manual_seed(1)
    text, blank = torch.randn(2, 1, 3, 8, generator=generator)
    (image,) = pipeline(
        prompt_embeds=text,
        negative_prompt_embeds=blank,
        num_inference_steps=3,
        generator=generator,
        output_type="pt",
    ).images
    return {"image": image, "ran on": sorted(seen), "rests on": pipeline.unet.conv_out.weight.device.type}


def in_groups(**options):
    return lambda pipeline: pipeline.enable_group_offload(torch.device(device), **options)


result = {"whole": paint(lambda pipeline: pipeline.to(device))}
if device != "cpu":
    result["model"] = paint(StableDiffusionPipeline.enable_model_cpu_offload)
    result["sequential"] = paint(StableDiffusionPipeline.enable_sequential_cpu_offload)
    result["groups"] = paint(in_groups(offload_type="leaf_level"))
    result["streamed groups"] = paint(in_groups(offload_type="leaf_level", use_stream=True))
torch.save(result, "rank0.pt")
