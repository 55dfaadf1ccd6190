"""Brings the table of an older target file to the present format, with the meaning that it had."""

from typing import Any

from layoutopt.target.model import Refusal, Target
from layoutopt.target.settings import checked, list_of, op_type, permutation

_SWITCHES = {
    "recurrent-transpose-merged": "keep-recurrent-transpose",
    "bare-quantized-gemm": "shield-quantized-gemm",
    "bare-integer-reshape": "group-integer-reshapes",
    "high-rank-layer": "keep-high-rank-idioms",
}
"""The traits whose prohibition switched a workaround on. Only the last is a trait still."""

_PUSHED = "elementwise Concat Pad ReduceMax ReduceMean ReduceSum Slice Softmax Split"


def from_version_1(table: dict[str, Any], base: Target) -> dict[str, Any]:
    """Format 1 wrote drawbacks as ten-thousandths of a price, and workarounds as traits.

    Whatever is malformed is left for the loader to name.
    """
    table = _with_refusals(table, base)
    traits, mishandles = table.get("traits", {}), table.get("mishandles", [])
    if not isinstance(traits, dict) or not isinstance(mishandles, list):
        return table
    workarounds, gone = dict.fromkeys(base.workarounds), list(_SWITCHES)[:-1]
    for trait, workaround in _SWITCHES.items():
        if traits.get(trait) == "forbidden" or trait in mishandles:
            workarounds[workaround] = None
        elif trait in traits:
            workarounds.pop(workaround, None)
    prices = {name: price for name, price in traits.items() if name not in gone}
    drawbacks = {name: 0 for name in prices if name in base.drawbacks}
    for name, price in prices.items():
        if type(price) is float and 0 < price < 1e9 and (rest := round(price * 10_000) % 100):
            prices[name], drawbacks[name] = round(price * 10_000) // 100 / 100, rest
    changed: dict[str, Any] = {"traits": prices}
    if "mishandles" in table:
        changed["mishandles"] = [each for each in mishandles if each not in gone]
    implied: dict[str, Any] = {"workarounds": list(workarounds), "drawbacks": drawbacks}
    if "kernel_layout" in table:
        turns = table["kernel_layout"] == "channels-last"
        implied["pushes_through"] = _PUSHED.split() if turns else []
        implied |= {"kernel_ranks": [*Target.kernel_ranks], "kernel_channels": 1}
    return table | changed | {key: item for key, item in implied.items() if key not in table}


def _with_refusals(table: dict[str, Any], base: Target) -> dict[str, Any]:
    """``cpu_ops`` and ``cpu_perms`` replaced those of the base, and ``axes`` added to its own."""
    rest = {key: item for key, item in table.items() if key not in ("cpu_ops", "cpu_perms", "axes")}
    if rest == table:
        return table
    ops = list_of("cpu_ops", table.get("cpu_ops", []), str)
    perms = list_of("cpu_perms", table.get("cpu_perms", []), list)
    axes = checked("axes", table.get("axes", {}), dict)
    kept = [
        each
        for each in base.refuses
        if not ("cpu_ops" in table and each == Refusal(each.op))
        and not ("cpu_perms" in table and each.perm)
        and not (each.op in axes and each.axes is not None)
    ]
    kept += [Refusal(op_type(op)) for op in ops]
    kept += [Refusal("Transpose", perm=permutation("cpu_perms", each)) for each in perms]
    kept += [Refusal(op_type(op), axes=list_of(f"axes.{op}", axes[op], int)) for op in axes]
    return rest | {"refuses": [*map(Refusal.as_table, kept), *rest.get("refuses", ())]}
