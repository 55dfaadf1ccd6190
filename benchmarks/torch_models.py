"""Full-size transformers with random weights, exported by torch.onnx."""

import torch
import transformers

IMAGE = "pixel_values"
TOKENS = "input_ids"

# The model's class, its input and the input's shape. Each configuration is the library's default.
ARCHITECTURES = {
    "bert": ("BertModel", TOKENS, (1, 128)),
    "convnext": ("ConvNextModel", IMAGE, (1, 3, 224, 224)),
    "focalnet": ("FocalNetModel", IMAGE, (1, 3, 224, 224)),
    "gpt2": ("GPT2Model", TOKENS, (1, 128)),
    "levit": ("LevitModel", IMAGE, (1, 3, 224, 224)),
    "mobilevit": ("MobileViTModel", IMAGE, (1, 3, 256, 256)),
    "pvtv2": ("PvtV2Model", IMAGE, (1, 3, 224, 224)),
    "segformer": ("SegformerForSemanticSegmentation", IMAGE, (1, 3, 512, 512)),
    "swin": ("SwinModel", IMAGE, (1, 3, 224, 224)),
    "vit": ("ViTModel", IMAGE, (1, 3, 224, 224)),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if x.is_floating_point():
            return self.model(x)[0]
        # Without a mask, GPT-2 looks for packed sequences by an op that has no ONNX form.
        return self.model(x, attention_mask=x >= 0)[0]


def randomize(model, sample):
    """Give biases and scales distinct values, and batch norms the statistics of `sample`."""
    model.eval()
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            model(sample)
    model.eval()


def export(architecture, path, dynamo):
    torch.manual_seed(0)
    class_name, input_name, shape = ARCHITECTURES[architecture]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(use_cache=False, attn_implementation="eager")
    model = FirstOutput(model_class(config))
    sample = torch.randint(1000, shape) if input_name == TOKENS else torch.rand(shape) * 2 - 1
    randomize(model, sample)
    torch.onnx.export(
        model,
        (sample,),
        path,
        input_names=[input_name],
        output_names=["output"],
        opset_version=20,
        dynamo=dynamo,
        external_data=False,
        verbose=False,
    )
