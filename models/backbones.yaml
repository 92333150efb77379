# Backbones by short name. Any other timm model works as `timm/<name>` or `hf-hub:<owner>/<name>`.
# Without a blueprint, the input size, mean and std come from timm's record of the weights.
# A blueprint's mean and std are ImageNet's unless it gives others.
# `expects` has the tiles that its makers used. Without it they are 512 px at 0.5 microns a pixel, resized bilinearly.
resnet18:
  source: timm/resnet18.a1_in1k
resnet50:
  source: timm/resnet50.a1_in1k
inception_v3:
  source: timm/inception_v3.tv_in1k
inception_resnet_v2:
  source: timm/inception_resnet_v2.tf_in1k
dinov2:
  source: timm/vit_small_patch14_dinov2.lvd142m
  arguments: {img_size: 224}

phikon-v2:
  source: hf-hub:owkin/phikon-v2
  expects: {tile_px: 224, mpp: 0.5, resize: bicubic}
  blueprint:
    architecture: vit_large_patch16_224
    arguments: {init_values: 1.0e-5}
    input_px: 224

# The rest are gated: their owners grant access on Hugging Face.
uni:
  source: hf-hub:MahmoodLab/UNI
  expects: {tile_px: 256, mpp: 0.5, resize: bilinear}
  blueprint:
    architecture: vit_large_patch16_224
    arguments: {init_values: 1.0e-5, dynamic_img_size: true}
    input_px: 224

uni2-h:
  source: hf-hub:MahmoodLab/UNI2-h
  expects: {tile_px: 256, mpp: 0.5, resize: bilinear}
  blueprint:
    architecture: vit_giant_patch14_224
    arguments:
      depth: 24
      num_heads: 24
      embed_dim: 1536
      mlp_ratio: 5.33334
      mlp_layer: SwiGLUPacked
      act_layer: SiLU
      init_values: 1.0e-5
      no_embed_class: true
      reg_tokens: 8
      dynamic_img_size: true
    input_px: 224

virchow2:
  source: hf-hub:paige-ai/Virchow2
  expects: {tile_px: 224, mpp: 0.5, resize: bicubic}
  blueprint:
    architecture: vit_huge_patch14_224
    arguments:
      mlp_ratio: 5.3375
      mlp_layer: SwiGLUPacked
      act_layer: SiLU
      init_values: 1.0e-5
      reg_tokens: 4
      global_pool: ""
      dynamic_img_size: true
    input_px: 224
    pooling: class_and_mean

h-optimus-0:
  source: hf-hub:bioptimus/H-optimus-0
  expects: {tile_px: 224, mpp: 0.5, resize: bilinear}
  blueprint: &h-optimus
    architecture: vit_giant_patch14_reg4_dinov2
    arguments: {img_size: 224}
    input_px: 224
    mean: [0.707223, 0.578729, 0.703617]
    std: [0.211883, 0.230117, 0.177517]

h-optimus-1:
  source: hf-hub:bioptimus/H-optimus-1
  expects: {tile_px: 224, mpp: 0.5, resize: bilinear}
  blueprint: *h-optimus

prov-gigapath:
  source: hf-hub:prov-gigapath/prov-gigapath
  expects: {tile_px: 256, mpp: 0.5, resize: bicubic}
  blueprint:
    architecture: vit_giant_patch14_dinov2
    arguments: {img_size: 224, patch_size: 16}
    input_px: 224
    crop: 0.875  # resized to 256, then the central 224
