"""The default target avoids every form that a built-in target knows its consumer to mishandle."""

import pytest

import layoutopt
from hazards import HAZARDS, tempted
from layoutopt.rules.traits import ALL_REWRITES
from layoutopt.target.loader import builtin_names, load_target
from models import feeds_for, run

MISHANDLED = {trait for name in builtin_names() for trait in load_target(name).mishandles}


def test_portable_forbids_whatever_a_consumer_mishandles():
    portable = load_target("portable")
    unused_rewrites = ALL_REWRITES.keys() - portable.rewrites
    out_of_reach = {name for name, each in HAZARDS.items() if unused_rewrites & {*each.rewrites}}
    assert MISHANDLED - out_of_reach
    assert not {trait for trait in MISHANDLED - out_of_reach if not portable.forbids(trait)}


def test_each_prohibition_has_a_model():
    portable = load_target("portable")
    workarounds = set(portable.workarounds) - {"keep-high-rank-idioms"}  # it only spares the CPU
    assert {*MISHANDLED, *filter(portable.forbids, portable.traits), *workarounds} == set(HAZARDS)


@pytest.mark.parametrize("trait", HAZARDS)
def test_the_default_avoids_a_form_that_is_valid_and_would_pay(trait):
    model, risky = HAZARDS[trait].model, tempted(trait)
    assert risky != layoutopt.optimize(model).model
    feeds = feeds_for(model, {})
    assert run(risky, feeds)[0] == pytest.approx(run(model, feeds)[0], abs=1e-5)
