"""What a rule can say about a form. Only the cost model says what each costs."""

REWRITES = {
    "matmul-to-conv": "MatMul or Gemm by a constant becomes a 1x1 Conv",
    "conv-to-matmul": "a 1x1 Conv becomes a MatMul or Gemm",
    "swap-matmul": "MatMul or Gemm runs with its operands swapped and transposed",
    "fold-heads": "a projection's weight gains a batch axis, so that it writes attention heads",
    "layer-norm": "LayerNormalization and RMSNormalization are decomposed, over any axis",
    "batch-norm": "BatchNormalization becomes a Mul and an Add",
    "instance-norm": "InstanceNormalization is decomposed",
    "global-pool": "a global pool becomes a reduction",
    "softmax": "Softmax and LogSoftmax before opset 13 are decomposed, over any axis",
    "depth-to-space": "DepthToSpace and SpaceToDepth replace a Transpose, or dissolve into one",
    "first-conv": "a first Conv reads channels-last data directly",
    "blocks-into-conv": "a Conv absorbs the space-to-depth before it, with a larger kernel",
    "batch-into-dilation": "a Conv absorbs the space-to-batch and batch-to-space round it",
    "conv-transpose": "a Conv and the pixel shuffle after it become a ConvTranspose",
    "attention": "MatMul, Softmax and MatMul become an Attention, from opset 23",
    "split-projection": "a fused projection, as of queries, keys and values, becomes several",
    "compress": "NonZero, Transpose and GatherND become a Compress",
}
"""The kinds of rewrite that ``--rewrite-ops`` may use, by the name that switches each off."""


TARGET_REWRITES = {
    "fuse-norm": "a decomposed norm becomes a LayerNormalization or an InstanceNormalization",
    "fuse-bias": "a MatMul of at most 48 rows and the Add of its bias become a Gemm",
    "rolls-as-gather": "a chain of rolls and window moves becomes one Gather",
    "patches-as-conv": "unfolding or folding 2x2 patches becomes a Conv or a ConvTranspose",
    "split-patch-conv": "a Conv over large patches becomes two with smaller kernels",
    "slice-heads": "a MatMul by a weight with a matrix for each head becomes one for each head",
    "fold-shapes": "a size or another small tensor that is known becomes a constant",
    "split-conv": "Convs that are joined and then split by channel become one for each part",
    "split-as-slices": "a Split becomes a Slice for each part",
    "split-wide-window": "a depthwise Conv whose window has over 25 places becomes several",
}
"""The kinds that remove no Transpose, and so are used only for a target that lists them."""

ALL_REWRITES = REWRITES | TARGET_REWRITES

TRAITS = {
    "reduction-off-last-axes": "a reduction over the last axes now runs over others",
    "mean-over-image-channels": "a ReduceMean, as in a norm, now runs over axis 1 of four",
    "softmax-off-last-axis": "a Softmax along the last axis now runs along another",
    "slice-on-last-axis": "a Slice or Split now cuts the last axis, and so copies in short runs",
    "concat-axis-moved": "a Concat of other than images now joins the last axis, or no longer",
    "mirror-pad-off-last-axes": "a Pad that reflects or repeats leaves the last axes",
    "nearest-resize-channels-last": "a nearest Resize scales other axes than the last ones",
    "linear-shrink-channels-last": "a linear Resize shrinks channels-last data",
    "linear-enlarge-channels-last": "a linear Resize enlarges channels-last data",
    "prelu-channels-last": "a PRelu's slopes leave axis 1",
    "batch-axis-moved": "the batch is no longer a tensor's first axis",
    "high-rank-transpose": (
        "a new Transpose has a rank above 4, or above 5 in a model of volumes, and replaces none "
        "that needed as much"
    ),
    "high-rank-layer": "a layer takes a new layout of a rank above 4, or 5 for volumes",
    "layer-moved": "a layer runs in any other layout than it did",
    "layer-reshaped": "a layer runs with axes merged or split, and not only reordered",
    "einsum-reordered": "an Einsum gets another equation",
    "gemm-transposes-first": "a Gemm by a constant now reads its first factor transposed",
    "biased-gemm-swapped": "a Gemm with a bias gets its weight as its first factor",
    "conv-rows-as-batch": "a 1x1 Conv takes the rows of its image for a batch",
    "norm-gains-axes": "a LayerNormalization runs over more axes than it did, as over [C, 1, 1]",
    "points-as-batch": "a BatchNormalization takes every point for an item of its batch",
    "weight-on-left": "a weight becomes the first factor of its product",
    "matmul-as-gemm": "a MatMul becomes a Gemm",
    "gemm-as-matmul": "a Gemm becomes a MatMul",
    "batched-matmul-as-gemm": "a batched MatMul of activations or large data becomes a Gemm",
    "gemm-merges-dynamic-axes": "a Conv becomes a Gemm whose rows merge several dynamic axes",
    "conv-not-2d": "a product becomes a Conv with one or three spatial axes",
    "separate-bias": "a product's bias becomes an Add of its own",
    "parts-fused-pair": "a new Transpose lies between two nodes that runtimes fuse",
    "scattering-transpose": "a large Transpose now copies element by element",
}
"""The traits of forms and of Transposes. Each kind of rewrite is a trait too."""

WORKAROUNDS = {
    "keep-recurrent-transpose": "the Transpose after a two-way recurrent layer stays as it is",
    "keep-high-rank-idioms": "an unfold or a quantized group of rank 6 stays as it is",
    "keep-reshaped-idioms": "a group norm or channel shuffle between two Reshapes stays as it is",
    "keep-signed-pairs": "nothing new comes between an int8 quantizer and its dequantizer",
    "shield-quantized-gemm": "a Gemm with a quantized bias does not read its weight directly",
    "group-integer-reshapes": "a new Reshape of quantized data gets a quantized group of its own",
}
"""The ways in which a result can steer clear of a consumer's faults."""

ABSORBED = {
    "matmul-operand": "a swap of the last two axes before a MatMul, perhaps past a scaling",
    "bare-matmul-operand": "such a swap, but not past a scaling",
    "size-one-axes": "a Transpose that moves only axes of size 1",
    "image-interface": "a Transpose of an image input or output, since the consumer turns those",
}
"""The Transposes that a consumer may run at no cost."""

PUSHES = {
    "elementwise": "every op that works element by element",
    "axis-split": "a Reshape that only splits axes",
    "pixel-reshape": "a Reshape that keeps the batch and the channels",
    "pixel-merge": "such a Reshape, but only from an image to tokens",
    "pixel-mean": "a ReduceMean that keeps the channels",
    "eagerly": "a Transpose to or from channels last is pushed even where it meets no other",
}
"""What a target may list in ``pushes_through``, besides op types."""

Traits = tuple[str, ...]

LARGE_BYTES = 1 << 18
"""From this size on, a slow way to move a tensor shows in a model's time."""
