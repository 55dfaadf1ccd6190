"""A target with channels-last kernels, and a block that it runs with needless Transposes."""

from models import integers, parse, target_file

CHANNELS_LAST = """
objective = "cost"
kernel_layout = "channels-last"
kernel_ops = ["Conv", "MaxPool"]
cpu_ops = ["Erf"]
rates.transpose = 1024
"""


def npu(folder):
    return target_file(folder, CHANNELS_LAST)


def grouped_block():
    """Between two Convs, a Softmax over groups of channels lies behind Reshapes."""
    return parse(
        """(float[2,3,5,7] x) => (float[2,4,5,7] y) {
        ["first"] a = Conv(x, k) ["erf"] b = Erf(a)
        split = Constant <value_ints = [2, 2, 3, 35]> () c = Reshape(b, split)
        d = Softmax <axis = 2> (c)
        merged = Constant <value_ints = [2, 6, 5, 7]> () e = Reshape(d, merged)
        ["second"] y = Conv(e, m) }""",
        k=(6, 3, 1, 1),
        m=(4, 6, 1, 1),
    )


def with_a_flat_output():
    """Its Transpose can wait until the data has shrunk."""
    return parse(
        """(float[2,3,5,7] x) => (float[2,6,4] y) { ["conv"] a = Conv(x, k)
        flat = Constant <value_ints = [2, 6, 35]> () b = Reshape(a, flat)
        y = Gather <axis = 2> (b, places) }""",
        k=(6, 3, 1, 1),
        places=integers(30, 2, 9, 17),
    )
