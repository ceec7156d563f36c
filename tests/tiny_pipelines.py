"""One real diffusers pipeline of each family, with random weights, small enough to build quickly and offline."""

import string

import diffusers
import tokenizers
import torch
import transformers

IMAGE_SIZE = 16
SHORT_PROMPTS = [f"{first} {second}" for first in "abcde" for second in "xy"]
_VOCABULARY = [
    "<|startoftext|>",
    "<|endoftext|>",
    *string.ascii_lowercase,
    *(f"{letter}</w>" for letter in string.ascii_lowercase),
]
_SCHEDULER_OPTIONS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}


def build_clip(with_projection=False, length=77):
    config = transformers.CLIPTextConfig(
        vocab_size=len(_VOCABULARY), hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2,
        projection_dim=8, bos_token_id=0, eos_token_id=1, pad_token_id=1, max_position_embeddings=length,
    )  # fmt: skip
    vocabulary = {token: index for index, token in enumerate(_VOCABULARY)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=length)
    model_class = transformers.CLIPTextModelWithProjection if with_projection else transformers.CLIPTextModel
    return model_class(config), tokenizer


def build_t5(width):
    vocabulary = [(token, -1.0) for token in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
    config = transformers.T5Config(vocab_size=len(vocabulary), d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config), transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0)


def build_vae(**options):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8], norm_num_groups=4, sample_size=IMAGE_SIZE, **options,
    )  # fmt: skip


def build_conditional_unet(width, **options):
    return diffusers.UNet2DConditionModel(
        IMAGE_SIZE // 2, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, cross_attention_dim=width,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=2, **options,
    )  # fmt: skip


def build_ddpm(**options):
    unet = diffusers.UNet2DModel(
        IMAGE_SIZE, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2,
    )  # fmt: skip
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(**options))


def build_sd(**options):
    scheduler = diffusers.DDIMScheduler(**_SCHEDULER_OPTIONS, clip_sample=False, timestep_spacing="trailing", **options)
    return diffusers.StableDiffusionPipeline(
        build_vae(), *build_clip(), build_conditional_unet(8), scheduler, None, None, None, False
    )


def build_sd_v():
    return build_sd(prediction_type="v_prediction", rescale_betas_zero_snr=True)


def build_sdxl():
    unet = build_conditional_unet(
        16, addition_embed_type="text_time", addition_time_embed_dim=4, projection_class_embeddings_input_dim=32
    )
    encoder, tokenizer = build_clip()
    encoder_2, tokenizer_2 = build_clip(True)
    scheduler = diffusers.EulerDiscreteScheduler(**_SCHEDULER_OPTIONS, timestep_spacing="trailing")
    autoencoder = build_vae(latents_mean=[0.1, 0.2, 0.3, 0.4], latents_std=[1.0, 2.0, 0.5, 1.5])
    return diffusers.StableDiffusionXLPipeline(autoencoder, encoder, encoder_2, tokenizer, tokenizer_2, unet, scheduler)


def build_sd3():
    network = diffusers.SD3Transformer2DModel(
        IMAGE_SIZE // 2, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=4, num_attention_heads=2,
        joint_attention_dim=16, caption_projection_dim=8, pooled_projection_dim=16,
    )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(
        network, scheduler, build_vae(shift_factor=0.06), *build_clip(True), *build_clip(True), *build_t5(16)
    )


def build_flux():
    network = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=8, pooled_projection_dim=8, guidance_embeds=True, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, build_vae(shift_factor=0.1), *build_clip(), *build_t5(8), network)


def build_pixart(pipeline_class=diffusers.PixArtAlphaPipeline, sample_size=IMAGE_SIZE // 2):
    network = diffusers.PixArtTransformer2DModel(
        2, 6, num_layers=1, norm_num_groups=4, cross_attention_dim=12, sample_size=sample_size, caption_channels=8
    )
    encoder, tokenizer = build_t5(8)
    scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    return pipeline_class(tokenizer, encoder, build_vae(), network, scheduler)


def build_pixart_1024():
    """Build the only size whose network is conditioned on the image resolution."""
    return build_pixart(sample_size=128)


def build_pixart_sigma():
    return build_pixart(diffusers.PixArtSigmaPipeline)


def build_dit():
    network = diffusers.DiTTransformer2DModel(
        2, 4, out_channels=8, num_layers=1, norm_num_groups=4, sample_size=IMAGE_SIZE // 2
    )
    scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    labels = {3: "fox, vulpes", 7: "hen"}
    (pipeline := diffusers.DiTPipeline(network, build_vae(), scheduler, labels)).register_to_config(id2label=labels)
    return pipeline


def build_language_model(name, model_name="Model", width=8, layer_count=2, **options):
    """Build a decoder-only text encoder, and a character tokenizer with a chat template."""
    tokens = ["<pad>", "<unk>", "<eos>", *string.printable]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>", model_max_length=512,
        chat_template="{% for message in messages %}>{{ message.content }}{% endfor %}",
    )  # fmt: skip
    config = {
        "vocab_size": len(tokens), "hidden_size": width, "intermediate_size": 8, "num_hidden_layers": layer_count,
        "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": width, "pad_token_id": 0, "bos_token_id": 2,
        "eos_token_id": 2,
    } | options  # fmt: skip
    if name == "Qwen2_5_VL":
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": width}
        config = {"text_config": config, "vision_config": vision}
    return getattr(transformers, name + model_name)(getattr(transformers, f"{name}Config")(**config)), tokenizer


def build_video_vae(vae_class):
    statistics = {"latents_mean": [0.1, 0.2, 0.3, 0.4], "latents_std": [1.0, 2.0, 0.5, 1.5]}
    if vae_class is diffusers.AutoencoderKLWan:
        statistics |= {"scale_factor_temporal": 4, "scale_factor_spatial": 4}
    return vae_class(
        base_dim=4, z_dim=4, dim_mult=[1, 1, 1], num_res_blocks=1, temperal_downsample=[True, True], **statistics
    )


def build_klein():
    network = diffusers.Flux2Transformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=24, timestep_guidance_channels=8, axes_dims_rope=(2, 2, 2, 2), guidance_embeds=False,
    )  # fmt: skip
    vae = diffusers.AutoencoderKLFlux2(
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8], layers_per_block=1, latent_channels=4, norm_num_groups=4,
    )  # fmt: skip
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(0.5, 2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler, vae, *build_language_model("Qwen3", "ForCausalLM", 8, 28), network)


def build_qwen():
    network = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=8, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    text = build_language_model("Qwen2_5_VL", "ForConditionalGeneration", rope_parameters=rope)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.QwenImagePipeline(scheduler, build_video_vae(diffusers.AutoencoderKLQwenImage), *text, network)


def build_zimage():
    network = diffusers.ZImageTransformer2DModel(
        in_channels=4, dim=16, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=8,
        axes_dims=[2, 2, 4], axes_lens=[256, 32, 32],
    )  # fmt: skip
    torch.nn.init.normal_(network.x_pad_token), torch.nn.init.normal_(network.cap_pad_token)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.ZImagePipeline(scheduler, build_vae(shift_factor=0.1), *build_language_model("Qwen3"), network)


def build_sana():
    network = diffusers.SanaTransformer2DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=4, num_layers=1, sample_size=32,
        num_cross_attention_heads=2, cross_attention_head_dim=4, cross_attention_dim=8, caption_channels=8,
    )  # fmt: skip
    vae = diffusers.AutoencoderDC(
        latent_channels=4, attention_head_dim=2, encoder_block_types="ResBlock", decoder_block_types="ResBlock",
        encoder_block_out_channels=(8, 8, 8, 8), decoder_block_out_channels=(8, 8, 8, 8), scaling_factor=0.4,
        encoder_layers_per_block=(1,) * 4, decoder_layers_per_block=(1,) * 4, encoder_qkv_multiscales=((),) * 4,
        decoder_qkv_multiscales=((),) * 4,
    )  # fmt: skip
    scheduler = diffusers.DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    encoder, tokenizer = build_language_model("Gemma2")
    return diffusers.SanaPipeline(tokenizer, encoder, vae, network, scheduler)


def build_lumina2():
    network = diffusers.Lumina2Transformer2DModel(
        sample_size=8, in_channels=4, hidden_size=16, num_layers=1, num_refiner_layers=1, num_attention_heads=2,
        num_kv_heads=2, multiple_of=8, axes_dim_rope=(4, 2, 2), cap_feat_dim=8,
    )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    return diffusers.Lumina2Pipeline(network, scheduler, build_vae(shift_factor=0.1), *build_language_model("Gemma2"))


def build_chroma():
    network = diffusers.ChromaTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=8, axes_dims_rope=(2, 2, 4), approximator_hidden_dim=8, approximator_layers=1,
    )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.ChromaPipeline(scheduler, build_vae(shift_factor=0.1), *build_t5(8), network)


def build_hidream():
    network = diffusers.HiDreamImageTransformer2DModel(
        patch_size=2, in_channels=4, out_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=8,
        num_attention_heads=2, caption_channels=[8, 8], text_emb_dim=16, num_routed_experts=2, num_activated_experts=1,
        axes_dims_rope=(4, 2, 2), max_resolution=(16, 16), llama_layers=(0, 1),
    )  # fmt: skip
    pipeline = diffusers.HiDreamImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), build_vae(shift_factor=0.1), *build_clip(True, 128),
        *build_clip(True, 128), *build_t5(8), *build_language_model("Llama", "ForCausalLM"), network,
    )  # fmt: skip
    pipeline.default_sample_size = 16  # it scales every request to this area
    return pipeline


def build_wan():
    network = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8,
        num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    encoder, tokenizer = build_t5(8)
    return diffusers.WanPipeline(tokenizer, encoder, build_video_vae(diffusers.AutoencoderKLWan), scheduler, network)


def build_pipeline(family, **options):
    """Call `build_<family>` with a fixed seed, and put the pipeline in eval mode."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipeline = globals()[f"build_{family}"](**options)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
