"""Remove Transposes from ONNX models by choosing a layout for the whole graph at once.

Public names are imported on first use, so that ``layoutopt --help`` does not load onnx.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from layoutopt.checking.checker import check as check
    from layoutopt.checking.result import CheckResult as CheckResult
    from layoutopt.counting import count_transposes as count_transposes
    from layoutopt.errors import InternalError as InternalError
    from layoutopt.errors import LayoutoptError as LayoutoptError
    from layoutopt.errors import ModelError as ModelError
    from layoutopt.errors import OptionError as OptionError
    from layoutopt.errors import RunError as RunError
    from layoutopt.explaining.explainer import explain as explain
    from layoutopt.explaining.result import Explanation as Explanation
    from layoutopt.inspection.figures import Stats as Stats
    from layoutopt.inspection.gatherer import stats as stats
    from layoutopt.inspection.layers import Summary as Summary
    from layoutopt.inspection.layers import SummaryPair as SummaryPair
    from layoutopt.inspection.prober import Probed as Probed
    from layoutopt.inspection.prober import probe as probe
    from layoutopt.inspection.summarizer import summary as summary
    from layoutopt.optimizer import Result as Result
    from layoutopt.optimizer import optimize as optimize
    from layoutopt.options import AxisRule as AxisRule
    from layoutopt.report import Report as Report

_HOMES = {
    "AxisRule": "options",
    "CheckResult": "checking.result",
    "Explanation": "explaining.result",
    "InternalError": "errors",
    "LayoutoptError": "errors",
    "ModelError": "errors",
    "OptionError": "errors",
    "Probed": "inspection.prober",
    "Report": "report",
    "Result": "optimizer",
    "RunError": "errors",
    "Stats": "inspection.figures",
    "Summary": "inspection.layers",
    "SummaryPair": "inspection.layers",
    "check": "checking.checker",
    "count_transposes": "counting",
    "explain": "explaining.explainer",
    "optimize": "optimizer",
    "probe": "inspection.prober",
    "stats": "inspection.gatherer",
    "summary": "inspection.summarizer",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("layoutopt.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'layoutopt' has no attribute {name!r}")
    return getattr(import_module(f"layoutopt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
