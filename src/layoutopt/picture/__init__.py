"""The HTML report: the figures, an op table, and the graph before and after."""

from layoutopt.picture.page import render_html

__all__ = ["render_html"]
