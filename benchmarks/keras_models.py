"""Full-size Keras 2 models with random weights, converted by tf2onnx."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
import tf_keras as keras
from tf_keras import layers

CLASSIFIER = {"weights": None, "classifier_activation": None}


def conv(x, filters, size=3, strides=1):
    x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
    return layers.ReLU()(layers.BatchNormalization()(x))


def mobilenetv2():
    return keras.applications.MobileNetV2(**CLASSIFIER)


def resnet50():
    return keras.applications.ResNet50(**CLASSIFIER)


def efficientnetb0():
    return keras.applications.EfficientNetB0(**CLASSIFIER)


def unet():
    x = image = keras.Input((256, 256, 3))
    skips = []
    for filters in (32, 64, 128, 256):
        skips.append(conv(conv(x, filters), filters))
        x = layers.MaxPool2D()(skips[-1])
    x = conv(x, 512)
    for skip in reversed(skips):
        filters = skip.shape[-1]
        x = layers.Concatenate()([layers.Conv2DTranspose(filters, 2, 2)(x), skip])
        x = conv(x, filters)
    return keras.Model(image, layers.Conv2D(21, 1)(x))


def groupnorm():
    """The decoder of a latent diffusion model: residual blocks with GroupNormalization."""

    def activate(x):
        return layers.Activation("swish")(layers.GroupNormalization(32)(x))

    x = latent = keras.Input((32, 32, 4))
    for filters in (256, 128, 64):
        x = layers.Conv2D(filters, 3, padding="same")(x)
        for _ in range(2):
            branch = layers.Conv2D(filters, 3, padding="same")(activate(x))
            x = x + layers.Conv2D(filters, 3, padding="same")(activate(branch))
        x = layers.UpSampling2D()(x)
    return keras.Model(latent, layers.Conv2D(3, 3, padding="same")(activate(x)))


def shufflenetv2():
    def depthwise(x, strides):
        x = layers.DepthwiseConv2D(3, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    def unit(x, half, strides):
        left, right = (conv(depthwise(x, 2), half, 1), x) if strides == 2 else tf.split(x, 2, -1)
        x = layers.Concatenate()([left, conv(depthwise(conv(right, half, 1), strides), half, 1)])
        _, height, width, channels = x.shape
        groups = layers.Reshape((height, width, 2, half))(x)
        return layers.Reshape((height, width, channels))(layers.Permute((1, 2, 4, 3))(groups))

    image = keras.Input((224, 224, 3))
    x = layers.MaxPool2D(3, 2, "same")(conv(image, 24, 3, 2))
    for half, units in ((58, 4), (116, 8), (232, 4)):
        for index in range(units):
            x = unit(x, half, 1 if index else 2)
    return keras.Model(image, layers.Dense(1000)(layers.GlobalAvgPool2D()(conv(x, 1024, 1))))


def ssd():
    """Box and class heads on six feature maps of a MobileNet."""
    base = keras.applications.MobileNet((320, 320, 3), weights=None, include_top=False)
    maps = [base.get_layer("conv_pw_11_relu").output, base.output]
    for filters in (512, 256, 256, 128):
        maps.append(conv(conv(maps[-1], filters // 2, 1), filters, 3, 2))

    def head(width):
        parts = [layers.Reshape((-1, width))(layers.Conv2D(6 * width, 1)(x)) for x in maps]
        return layers.Concatenate(axis=1)(parts)

    return keras.Model(base.input, [head(4), layers.Softmax()(head(91))])


def convlstm():
    """Next-frame prediction. Each recurrent layer becomes a Loop."""
    x = frames = keras.Input((10, 64, 64, 1))
    for size in (5, 3):
        x = layers.ConvLSTM2D(32, size, padding="same", return_sequences=True)(x)
    return keras.Model(frames, layers.Conv3D(1, 3, padding="same")(x))


def randomize(model):
    """Make the outputs depend on the input and on every parameter, as in a trained model.

    Fresh biases and scales are all alike, which hides a wrong axis, and without batch statistics
    the signal dies out within a few layers.
    """
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        if weight.shape.rank == 1:
            weight.assign(weight.numpy() + rng.normal(0, 0.1, weight.shape))
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(rng.uniform(-1, 1, (2, *model.input_shape[1:])).astype("float32"), training=True)


def export(architecture, path, optimizer):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model = globals()[architecture]()
    randomize(model)
    signature = [tf.TensorSpec((1, *model.input_shape[1:]), name="input")]
    passes = None if optimizer else {}  # None stands for all of them
    proto, _ = tf2onnx.convert.from_keras(model, signature, opset=17, optimizers=passes)
    onnx.save(proto, path)
