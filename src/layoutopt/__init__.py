"""Remove Transposes from ONNX models by choosing a layout for the whole graph at once.

Public names are imported on first use, so that ``layoutopt --help`` does not load onnx.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from layoutopt.errors import InternalError as InternalError
    from layoutopt.errors import LayoutoptError as LayoutoptError
    from layoutopt.errors import ModelError as ModelError
    from layoutopt.errors import OptionError as OptionError
    from layoutopt.errors import RunError as RunError
    from layoutopt.optimizer import Result as Result
    from layoutopt.optimizer import optimize as optimize
    from layoutopt.report import Report as Report
    from layoutopt.rules.rule import AxisRule as AxisRule
    from layoutopt.tools.calibrate.calibrator import Calibration as Calibration
    from layoutopt.tools.calibrate.calibrator import calibrate as calibrate
    from layoutopt.tools.check.checker import check as check
    from layoutopt.tools.check.result import CheckResult as CheckResult
    from layoutopt.tools.count import count_transposes as count_transposes
    from layoutopt.tools.explain.explainer import explain as explain
    from layoutopt.tools.explain.result import Explanation as Explanation
    from layoutopt.tools.layers import layer_graph as layer_graph
    from layoutopt.tools.probe import Probed as Probed
    from layoutopt.tools.probe import probe as probe
    from layoutopt.tools.profile.profiler import profile as profile
    from layoutopt.tools.profile.result import Profile as Profile
    from layoutopt.tools.stats.gatherer import stats as stats
    from layoutopt.tools.stats.result import Stats as Stats
    from layoutopt.tools.summary.result import Summary as Summary
    from layoutopt.tools.summary.result import SummaryPair as SummaryPair
    from layoutopt.tools.summary.summarizer import summary as summary
    from layoutopt.tools.tune.result import Tuned as Tuned
    from layoutopt.tools.tune.tuner import tune as tune

_HOMES = {
    "AxisRule": "rules.rule",
    "Calibration": "tools.calibrate.calibrator",
    "CheckResult": "tools.check.result",
    "Explanation": "tools.explain.result",
    "InternalError": "errors",
    "LayoutoptError": "errors",
    "ModelError": "errors",
    "OptionError": "errors",
    "Probed": "tools.probe",
    "Profile": "tools.profile.result",
    "Report": "report",
    "Result": "optimizer",
    "RunError": "errors",
    "Stats": "tools.stats.result",
    "Summary": "tools.summary.result",
    "SummaryPair": "tools.summary.result",
    "Tuned": "tools.tune.result",
    "calibrate": "tools.calibrate.calibrator",
    "check": "tools.check.checker",
    "count_transposes": "tools.count",
    "explain": "tools.explain.explainer",
    "layer_graph": "tools.layers",
    "optimize": "optimizer",
    "probe": "tools.probe",
    "profile": "tools.profile.profiler",
    "stats": "tools.stats.gatherer",
    "summary": "tools.summary.summarizer",
    "tune": "tools.tune.tuner",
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
