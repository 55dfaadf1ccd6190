import pytest

from layoutopt.files.load import load
from layoutopt.ir.copying import have_one_form
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from models import integers, parse

BODY = "a = TO_LAST (x) b = Neg(a) c = Sub(a, b) y = Reshape(c, target)"


def imported(body, target=(24, 5)):
    text = f"(float[2,3,4,5] x) => (float[?,?] y) {{ {body} }}"
    model = import_model(load(parse(text, target=integers(*target))))
    infer_shapes(model)
    return model


def test_names_are_no_part_of_a_form():
    assert have_one_form(imported(BODY), imported(BODY.replace(" b", " other")))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Neg", "Abs"),
        ("Sub(a, b)", "Sub(b, a)"),
        ("TO_LAST", "TO_FIRST"),
        ("y =", "d = Neg(c) y ="),
    ],
)
def test_ops_operands_and_attributes_are(old, new):
    assert not have_one_form(imported(BODY), imported(BODY.replace(old, new)))


def test_so_are_constants():
    assert not have_one_form(imported(BODY), imported(BODY, (24, -1)))
