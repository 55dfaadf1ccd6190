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
}
"""The kinds of rewrite that ``--rewrite-ops`` may use, by the name that switches each off."""


TRAITS = {
    "reduction-off-last-axes": "a reduction over the last axes now runs over others",
    "softmax-off-last-axis": "a Softmax along the last axis now runs along another",
    "slice-on-last-axis": "a Slice now cuts the last axis, and so copies in short runs",
    "mirror-pad-off-last-axes": "a Pad that reflects or repeats leaves the last axes",
    "nearest-resize-channels-last": "a nearest Resize scales other axes than the last ones",
    "linear-shrink-channels-last": "a linear Resize shrinks channels-last data",
    "linear-enlarge-channels-last": "a linear Resize enlarges channels-last data",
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

Traits = tuple[str, ...]

LARGE_BYTES = 1 << 18
"""From this size on, a slow way to move a tensor shows in a model's time."""
