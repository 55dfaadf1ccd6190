"""What the target qnn does, as measured with Qualcomm's compiler."""

from models import attribute, integers, ops, optimized, parse


def test_tokens_between_two_convs_stay_an_image():
    text = """(float[1,16,12,20] x) => (float[1,16,12,20] y) {
        a = Conv (x, w)
        flat = Reshape (a, merged)
        tokens = Transpose <perm = [0, 2, 1]> (flat)
        normed = LayerNormalization (tokens, gain)
        mixed = MatMul (normed, m)
        back = Transpose <perm = [0, 2, 1]> (mixed)
        b = Reshape (back, image)
        y = Conv (b, w)
    }"""
    shapes = {"merged": integers(1, 16, 240), "image": integers(1, 16, 12, 20)}
    model = parse(text, w=(16, 16, 1, 1), gain=(16,), m=(16, 16), **shapes)
    assert "Reshape" not in ops(optimized(model, target="qnn").model)


def between_convs(middle, parted):
    text = f"""(float[1,24,12,20] x) => (float[1,24,12,20] y) {{
        a = Conv (x, w)
        b = Reshape (a, parted)
        c = {middle}
        d = Reshape (c, image)
        y = Conv (d, w)
    }}"""
    shapes = {"parted": integers(*parted), "image": integers(1, 24, 12, 20)}
    return parse(text, w=(24, 24, 1, 1), gain=(8,), **shapes)


def test_a_group_norm_and_a_channel_shuffle_stay_as_they_are_exported():
    for model in (
        between_convs("InstanceNormalization (b, gain, gain)", (1, 8, 720)),
        between_convs("Transpose <perm = [0, 2, 1, 3, 4]> (b)", (1, 2, 12, 12, 20)),
    ):
        assert optimized(model, target="qnn").model == model


def test_a_join_of_convs_is_not_moved_to_cut_heads_from_the_last_axis():
    text = """(float[1,24,5,7] x) => (float[1,4,35,12] y) {
        a = Conv (x, w)
        b = Conv (a, w)
        both = Concat <axis = 1> (a, b)
        heads = Reshape (both, parted)
        y = Transpose <perm = [0, 1, 3, 2]> (heads)
    }"""
    model = parse(text, w=(24, 24, 1, 1), parted=integers(1, 4, 12, 35))
    assert attribute(optimized(model, target="qnn").model, "Concat", "axis") == 1
