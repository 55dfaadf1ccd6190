"""Export and fetch the full-size models that the benchmarks use, into benchmarks/models.

A name is ROUTE_ARCHITECTURE. Models that are already there are kept.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

import common
import running

MODELS = {
    # Keras through tf2onnx, with its optimizer off and on
    "tfraw": ("mobilenetv2", "resnet50", "efficientnetb0", "unet", "shufflenetv2"),
    "tfopt": ("efficientnetb0", "groupnorm", "shufflenetv2", "ssd", "convlstm"),
    # PyTorch's TorchScript and dynamo exporters
    "pt": ("convnext", "focalnet", "levit", "mobilevit", "pvtv2", "segformer", "swin", "gpt2"),
    "dyn": ("convnext", "vit", "bert"),
    # The tfraw model, quantized to int8 by onnxruntime
    "qdq": ("unet",),
    # Files that others published on Hugging Face
    "pub": ("minilm", "piper"),
}

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}

TOKENS = np.random.default_rng(0).integers(1, 100, (1, 128))

# Inputs for the models that random ones do not suit.
FEEDS = {
    "pub_minilm": {
        "input_ids": TOKENS,
        "attention_mask": np.ones_like(TOKENS),
        "token_type_ids": np.zeros_like(TOKENS),
    },
    "pub_piper": {
        "input": TOKENS[:, :48],
        "input_lengths": np.array([48]),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, so that two runs agree
    },
}


def quantize(source, target):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([running.feeds_for(source)])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(source, target, Samples(), per_channel=True)


def make(route, architecture, target):
    if route in ("tfraw", "tfopt"):
        import keras_models

        keras_models.export(architecture, target, optimizer=route == "tfopt")
    elif route in ("pt", "dyn"):
        import torch_models

        torch_models.export(architecture, target, dynamo=route == "dyn")
    elif route == "qdq":
        # The quantizer writes scratch files beside its input.
        quantize(Path(shutil.copy(ensure(f"tfraw_{architecture}"), target.parent)), target)
    else:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(*PUBLISHED[architecture]), target)


def ensure(name):
    """The path of a model, which is made first if it is missing."""
    path = common.MODELS / f"{name}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=common.MODELS) as scratch:
            make(*name.split("_"), Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    if name in FEEDS:
        np.savez(path.with_suffix(".npz"), **FEEDS[name])
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_only_argument(parser)
    args = parser.parse_args()
    names = [f"{route}_{model}" for route, models in MODELS.items() for model in models]
    common.MODELS.mkdir(exist_ok=True)
    for name in common.select(names, args.only):
        print(f"{name}: {ensure(name).stat().st_size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
