# Backbones by short name. Any other timm model works as `timm/<name>` or `hf-hub:<owner>/<name>`.
# Input size, mean and std come from the weights' own timm record unless they are given here.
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
  input_px: 224
