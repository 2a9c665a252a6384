"""The environment of the HTML templates, which escapes every value that is put into a page."""

import jinja2
from markupsafe import Markup

from bagflow.inspecting.report.drawing import as_svg, clipped, rounded_time
from bagflow_common.text import counted

_VALUE_CHARACTERS = 300

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bagflow.inspecting.report"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: value if isinstance(value, Markup) else clipped(str(value), _VALUE_CHARACTERS),
)
# Matplotlib escapes the words in a chart.
TEMPLATES.filters.update(svg=lambda figure: Markup(as_svg(figure)), time=rounded_time, counted=counted)
