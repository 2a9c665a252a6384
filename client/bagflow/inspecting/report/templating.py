"""The environment of the HTML templates, which escapes every value that is put into a page."""

import jinja2
from markupsafe import Markup

from bagflow.inspecting.report.wording import clipped, rounded_time
from bagflow_common.text import counted

_VALUE_CHARACTERS = 300


def environment(package: str) -> jinja2.Environment:
    """For the package's folder `templates`. A value becomes one line, and a long one loses its middle."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else clipped(str(value), _VALUE_CHARACTERS),
    )
    templates.filters.update(time=rounded_time, counted=counted)
    return templates
