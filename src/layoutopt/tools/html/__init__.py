"""The HTML report: one page that draws the graph before and after."""
